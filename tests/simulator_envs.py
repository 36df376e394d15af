"""Small batched envs with the conventions of Gymnasium, Isaac Lab and ManiSkill."""

import dataclasses
import types

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

STALE_VALUE = -77.0


class Counters(VectorEnv):
    """Env `i` observes [t], gives reward 1 and ends at step `lengths[i]`. Every result is a reused buffer.

    `final_key` is the `info` key of the last observations, whose rows for running episodes are stale.
    """

    def __init__(
        self,
        num_envs,
        lengths=(3, 5),
        mode="SameStep",
        ending="terminated",
        final_key="final_obs",
        continuous=False,
        device="cpu",
    ):
        self.num_envs, self.ending, self.final_key, self.device = num_envs, ending, final_key, device
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space = spaces.Box(0, np.inf, (1,))
        self.single_action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.lengths = torch.tensor(np.resize(lengths, num_envs)).to(device)
        self.obs, self.final_obs = torch.zeros(2, num_envs, 1, device=device)
        self.reward = torch.zeros(num_envs, device=device)
        self.is_done = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.reward_per_step = 1.0

    def set_reward(self, reward):
        self.reward_per_step = reward
        return reward

    def reset(self, *, seed=None, options=None):
        mask = (options or {}).get("reset_mask", torch.ones_like(self.is_done))
        self.obs.masked_fill_(mask[:, None], 0)
        self.is_done.zero_()
        self.reward.fill_(STALE_VALUE)
        return self.obs, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device == self.obs.device
        actions.zero_()
        mode, was_done = self.metadata["autoreset_mode"], self.is_done.clone()
        self.obs += 1
        self.reward.fill_(self.reward_per_step)
        if mode is AutoresetMode.NEXT_STEP:
            self.obs.masked_fill_(was_done[:, None], 0)
            self.reward.masked_fill_(was_done, 0)
        self.is_done.copy_(self.obs[:, 0] >= self.lengths)
        info = {"age": self.obs[:, 0].clone(), "log": {"tensor_term": self.reward.max() * 2, "number_term": 3}}
        if mode is AutoresetMode.SAME_STEP:
            self.final_obs.copy_(torch.where(self.is_done[:, None], self.obs, STALE_VALUE))
            info |= {self.final_key: self.final_obs} if self.final_key else {}
            self.obs.masked_fill_(self.is_done[:, None], 0)
        flags = (self.is_done, torch.zeros_like(self.is_done))
        return self.obs, self.reward, *(flags if self.ending == "terminated" else flags[::-1]), info


class ArrayCounters(gym.vector.VectorWrapper):
    """`Counters`, with NumPy arrays."""

    def __init__(self, num_envs, **settings):
        super().__init__(Counters(num_envs, **settings))

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(options={key: torch.from_numpy(mask) for key, mask in (options or {}).items()})
        return obs.numpy(), info

    def step(self, actions):
        *results, info = self.env.step(torch.from_numpy(actions))
        return *(result.numpy() for result in results), {key: info[key].numpy() for key in info.keys() - {"log"}}


class FaultyCounters(Counters):
    """From its step `first_step` on, one result has the named fault."""

    def __init__(self, num_envs, fault, first_step=1):
        super().__init__(num_envs)
        self.fault, self.remaining_count = fault, first_step

    def step(self, actions):
        obs, reward, terminated, truncated, info = super().step(actions)
        self.remaining_count -= 1
        match self.fault if self.remaining_count <= 0 else None:
            case "shape":
                obs = obs.repeat(1, 2)
            case "device":
                reward = reward.to("meta")
            case "dtype":
                terminated = terminated.float()
            case "not_finite":
                reward[-1] = torch.nan
            case "four_values":
                return obs, reward, terminated, info
        return obs, reward, terminated, truncated, info


class SingleInstanceCounters(Counters):
    """A second instance raises. With `reset(options={"marker": True})`, observations and rewards gain 1,000."""

    instance_count = 0

    def __init__(self, num_envs, continuous=False):
        if SingleInstanceCounters.instance_count:
            raise RuntimeError("Simulation context already exists.")
        SingleInstanceCounters.instance_count += 1
        super().__init__(num_envs, lengths=(7,), continuous=continuous)
        self.offset = 0

    def reset(self, *, seed=None, options=None):
        self.offset = 1000 if options else 0
        return super().reset()[0] + self.offset, {}

    def step(self, actions):
        obs, reward, terminated, truncated, info = super().step(actions)
        final_obs = info["final_obs"] + self.offset
        return obs + self.offset, reward + self.offset, terminated, truncated, {"final_obs": final_obs}


class MaskedCounters(Counters):
    """Allows only the action `t % 2`, and none at an episode's end. Reward 1 is for an allowed action."""

    def compute_mask(self, obs):
        return (obs.long() % 2 == torch.arange(2, device=self.device)) & (obs < self.lengths[:, None])

    def reset(self, **arguments):
        obs, _ = super().reset(**arguments)
        return obs, {"action_mask": self.compute_mask(obs)}

    def step(self, actions):
        is_allowed = self.compute_mask(self.obs).gather(1, actions[:, None])[:, 0]
        obs, reward, terminated, truncated, info = super().step(actions)
        return obs, reward * is_allowed, terminated, truncated, info | {"action_mask": self.compute_mask(obs)}


@dataclasses.dataclass
class IsaacPointConfig:
    scene: object = dataclasses.field(default_factory=lambda: types.SimpleNamespace(num_envs=4096))
    sim: object = dataclasses.field(default_factory=lambda: types.SimpleNamespace(device="cuda:0"))
    rewards: object = dataclasses.field(default_factory=lambda: types.SimpleNamespace(weight=1.0))
    compute_final_obs: bool = False
    is_finite_horizon: bool = False


class IsaacPoint(gym.Env):
    """A point that should move to 0. As in Isaac Lab, `extras` is one dict whose entries go stale."""

    is_vector_env = True
    max_episode_length = 20
    instances = []

    def __init__(self, cfg, render_mode=None, **kwargs):
        assert all(env.is_closed for env in self.instances), "Isaac Sim would crash"
        self.instances.append(self)
        self.cfg, self.num_envs, self.device, self.is_closed = cfg, cfg.scene.num_envs, cfg.sim.device, False
        groups = {"policy": spaces.Box(-np.inf, np.inf, (1,)), "critic": spaces.Box(-np.inf, np.inf, (2,))}
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = batch_space(groups["policy"], self.num_envs)  # as in `DirectRLEnv`
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self.position = torch.zeros(self.num_envs, 1, device=self.device)
        self.extras, self.common_step_counter = {}, 0

    def compute_observation(self):
        return {"policy": self.position, "critic": torch.cat([self.position, self.episode_length_buf[:, None]], 1)}

    def reset(self, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.position.uniform_(-1, 1)
        self.episode_length_buf.zero_()
        return self.compute_observation(), self.extras

    def step(self, action):
        self.position += 0.1 * action.clamp(-1, 1)
        self.episode_length_buf += 1
        self.common_step_counter += 1
        reward = -self.cfg.rewards.weight * self.position[:, 0].abs()
        time_outs = self.episode_length_buf >= self.max_episode_length
        if time_outs.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {key: rows.clone() for key, rows in self.compute_observation().items()}
            self.extras["log"] = {
                "Episode_Reward/distance": reward[time_outs].mean(),
                "Episode_Termination/time_out": 1,
            }
            self.position[time_outs] = torch.rand_like(self.position[time_outs]) * 2 - 1
            self.episode_length_buf[time_outs] = 0
        return self.compute_observation(), reward, torch.zeros_like(time_outs), time_outs, self.extras

    def close(self):
        self.is_closed = True


class ManiSkillCounters(Counters):
    """As in ManiSkill, `final_observation` and `final_info` are absent unless an episode has ended."""

    def __init__(self, num_envs, max_episode_steps, render_mode=None):
        super().__init__(num_envs, (3, max_episode_steps), final_key="final_observation", ending="truncated")
        self.metadata |= {"render_modes": ["rgb_array"]}
        self.render_mode = render_mode

    def step(self, actions):
        obs, reward, terminated, truncated, info = super().step(actions)
        step_info = {"success": info["age"] == 3, "episode": {"cost": torch.full_like(reward, 0.5)}}
        if not truncated.any():
            return obs, reward, terminated, truncated, step_info
        final_entries = {"final_observation": info["final_observation"], "final_info": step_info}
        return obs, reward, terminated, truncated, step_info | final_entries | {"success": torch.zeros_like(truncated)}

    def render(self):
        return torch.zeros(self.num_envs, 16, 16, 3, dtype=torch.uint8)


class BatchedSpacesEnv:
    """Declares only batched spaces, and has no Gymnasium base class."""

    def __init__(self, num_envs):
        self.num_envs, self.counters = num_envs, Counters(num_envs)
        self.observation_space, self.action_space = self.counters.observation_space, self.counters.action_space
        self.reset, self.step = self.counters.reset, self.counters.step


gym.register("Counters-v0", vector_entry_point=Counters)
gym.register("ArrayCounters-v0", vector_entry_point="simulator_envs:ArrayCounters")
gym.register("FaultyCounters-v0", vector_entry_point=FaultyCounters)
gym.register("SingleInstanceCounters-v0", vector_entry_point=SingleInstanceCounters)
gym.register("ManiSkillCounters-v0", vector_entry_point=ManiSkillCounters, max_episode_steps=5)
gym.register(
    "IsaacPoint-v0",
    entry_point="simulator_envs:IsaacPoint",
    disable_env_checker=True,
    kwargs={"env_cfg_entry_point": "simulator_envs:IsaacPointConfig"},
)

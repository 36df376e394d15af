"""`TensorEnv`s whose true values are known. On a command line they are `toy_tensor_envs:CLASS`."""

import numpy as np
import torch
from gymnasium import spaces

import fulmen


class Counter(fulmen.TensorEnv):
    """Observes [t] and gives reward 1 per step. Env i terminates at step `lengths[i % len(lengths)]`."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(3, 5)):
        self.lengths, self.reward = torch.tensor(lengths), 1.0

    def set_reward(self, reward):
        self.reward = reward
        return reward

    def sample_initial_state(self, num_envs):
        return torch.zeros(num_envs, 1, device=self.device)

    def compute_observation(self, state):
        return state

    def compute_transition(self, state, action):
        state += 1  # in place, as users do
        length = self.lengths[torch.arange(len(state), device=self.device) % len(self.lengths)]
        return state, self.reward, state[:, 0] == length, {"is_success": length == 3, "cost": state[:, 0]}


class Point(fulmen.TensorEnv):
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 20

    def sample_initial_state(self, num_envs):
        return torch.rand(num_envs, 2, device=self.device) * 2 - 1

    def compute_observation(self, state):
        return state

    def compute_transition(self, state, action):
        state = (state + 0.1 * action + 0.01 * torch.randn_like(state)).clamp(-1, 1)
        distance = state.norm(dim=1)
        return state, -distance, distance < 0.05


class MaskedCue(fulmen.TensorEnv):
    """Shows a cue in the first of three steps, and rewards its index in the last. Action 2 is masked, and pays NaN."""

    observation_space = spaces.Dict(cue=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def sample_initial_state(self, num_envs):
        cue = torch.randint(2, (num_envs,), device=self.device)
        return {"cue": cue, "step": torch.zeros_like(cue)}

    def compute_observation(self, state):
        mask = (torch.arange(3, device=self.device) < 2) & (state["step"] < 3)[:, None]  # the last allows nothing
        return {"cue": torch.where(state["step"] == 0, state["cue"], 2), "action_mask": mask}

    def compute_transition(self, state, action):
        terminated = state["step"] == 2
        reward = torch.where(action == 2, torch.nan, (terminated & (action == state["cue"])).float())
        return state | {"step": state["step"] + 1}, reward, terminated


class Faulty(Counter):
    """Env 2,718 gives a NaN at its step `fault_step`."""

    def __init__(self, fault_step=5):
        super().__init__(lengths=[1000])
        self.fault_step = fault_step

    def compute_transition(self, state, action):
        state, _, terminated, _ = super().compute_transition(state, action)
        is_faulty = (torch.arange(len(state), device=self.device) == 2718) & (state[:, 0] == self.fault_step)
        return state, torch.where(is_faulty, torch.nan, 1.0), terminated

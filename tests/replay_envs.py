"""Tensor envs and settings for short off-policy runs. On a command line, one is `replay_envs:MaskedWalk-v0`."""

import signal

import gymnasium as gym
import torch
from gymnasium import spaces
from pytorch_lightning import Callback

import fulmen

SETTINGS = (
    *("preset=none", "total_steps=960", "env.num_envs=16", "eval.episodes=0"),
    *("model.hidden_sizes=[8]", "algo.warmup_steps=64", "algo.batch_size=16", "algo.train_every_steps=32"),
    "buffer.capacity=400",
)
CONTINUOUS, MASKED = "env=replay_envs:Walk-v0", "env=replay_envs:MaskedWalk-v0"
OVERRIDES_BY_ALGO = {
    "sac": (CONTINUOUS, "buffer.n_step=3", "buffer.eviction=random"),
    "td3": (CONTINUOUS, "env.frame_stack=2", "buffer.capacity=20"),
    "dqn": (MASKED,),
    "rainbow": (MASKED, "algo.atoms=5"),
    "r2d2": (MASKED, "buffer.block_length=2", "buffer.sequence_length=2", "buffer.n_step=2", "buffer.burn_in=1"),
}


class Walk(fulmen.TensorEnv):
    """A noisy walk that terminates outside [-1, 1]. The reward is the position."""

    observation_space = action_space = spaces.Box(-2, 2, (1,))
    max_episode_steps = 7

    def sample_initial_state(self, num_envs):
        return torch.rand(num_envs, 1, device=self.device) - 0.5

    def compute_observation(self, state):
        return state

    def compute_transition(self, state, action):
        position = state + 0.2 * action + 0.1 * torch.rand_like(state)
        return position, position[:, 0], position[:, 0].abs() > 1


class MaskedWalk(Walk):
    """Actions 0 and 1 move left and right. Action 2 is never allowed, and gives a reward that stops the run."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), position=Walk.observation_space)
    action_space = spaces.Discrete(3)

    def compute_observation(self, state):
        return {"action_mask": (torch.arange(3, device=self.device) < 2).expand(len(state), 3), "position": state}

    def compute_transition(self, state, action):
        position, reward, terminated = super().compute_transition(state, 4.0 * action[:, None] - 2)
        return position, reward.masked_fill(action == 2, torch.nan), terminated


gym.register("Walk-v0", Walk)
gym.register("MaskedWalk-v0", MaskedWalk)


class SignalAtUpdate(Callback):
    """Raises SIGTERM on rank 0, during the update number `update_count`."""

    def __init__(self, update_count):
        self.update_count = update_count

    def on_train_start(self, trainer, algorithm):
        record_update = algorithm.reporter.record_update

        def record_and_signal(*args):
            record_update(*args)
            if algorithm.clock.updates == self.update_count and trainer.is_global_zero:
                signal.raise_signal(signal.SIGTERM)

        algorithm.reporter.record_update = record_and_signal

"""`env.frame_stack` for batched envs, with the results of `gymnasium.wrappers.FrameStackObservation`."""

from typing import Any

import gymnasium as gym
import torch

from fulmen.envs.batched import StepResult
from fulmen.envs.config import EnvConfig
from fulmen.envs.tensor_reader import Tensors, select_rows
from fulmen.spaces import Spaces


def make_stacked_spaces(
    observation: gym.Space[Any], action: gym.Space[Any], config: EnvConfig, mask_in_info: bool = False
) -> Spaces:
    """Return the spaces of a batched env as its policy sees them, from those of one env."""
    frame_count = config.frame_stack or 1
    stacked = gym.vector.utils.batch_space(observation, frame_count) if frame_count > 1 else observation
    return Spaces(stacked, action, mask_in_info=mask_in_info, obs_keys=config.obs_keys, frame_stack=frame_count)


def repeat_first_frame(spaces: Spaces, frame: Tensors) -> Tensors:
    """Return the stacks at an episode's start. The action mask is not stacked."""
    if spaces.frame_stack == 1:
        return frame
    return frame | {part.name: frame[part.name][:, None].expand(-1, *part.shape) for part in spaces.observed_parts}


def stack_frames(spaces: Spaces, stacks: Tensors, result: StepResult) -> StepResult:
    """Return `result` with stacks in place of its frames. `stacks` is the observation that was acted on."""
    if spaces.frame_stack == 1:
        return result
    ended, obs, next_obs = result.terminated | result.truncated, repeat_first_frame(spaces, result.obs), {}
    for name in (part.name for part in spaces.observed_parts):
        next_obs[name] = torch.cat([stacks[name][:, 1:], result.next_obs[name][:, None]], dim=1)
        obs[name] = select_rows(ended, obs[name], next_obs[name])
    return result._replace(obs=obs, next_obs=result.next_obs | next_obs)

"""The loop that steps host envs with a policy and records the steps."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fulmen.buffers.steps import StepArrays, Steps
from fulmen.compilation.tape import Tape
from fulmen.data.device_acting import DeviceActing
from fulmen.data.step_checks import check_steps_finite
from fulmen.envs.base import DoneEvent, Envs
from fulmen.envs.vector import VectorEnvs
from fulmen.nn.policy import Policy
from fulmen.seeds import Stream, derive_seed

log = logging.getLogger(__name__)


class Episode(NamedTuple):
    """A finished episode. `score` is the sum of the env's unclipped rewards."""

    env: int
    score: float
    length: int
    info: Mapping[str, float]


def derive_env_seeds(seed: int, collector_index: int, num_envs: int) -> list[int]:
    """Return the seeds of one training collector's envs. No two collectors of a run share a seed."""
    return [derive_seed(seed, Stream.ENV, collector_index * num_envs + env) for env in range(num_envs)]


class Collector:
    """Steps `envs` with `policy`, and writes the results into NumPy views of the CPU tensors `steps`.

    `storage` is either that record, or the number of steps to allocate for it. `compile` is called once, and returns a
    faster form of the acting function. Call `reset` or `load_state_dict` before `collect`.
    """

    def __init__(
        self,
        envs: Envs,
        policy: Policy,
        storage: Steps | int,
        *,
        clip_rewards: bool = False,
        deterministic: bool = False,
        compile: Callable[[Callable[[], None]], Callable[[], None]] | None = None,
    ) -> None:
        self.envs, self.policy = envs, policy
        self._env_name = envs.name if isinstance(envs, VectorEnvs) else None
        self.clip_rewards = clip_rewards
        if isinstance(storage, int):
            storage = Steps.allocate(envs.spaces, storage, envs.num_envs, policy.state_size)
        self.steps = storage
        self.episodes: list[Episode] = []
        self.vector_steps = 0
        self._scores = np.zeros(envs.num_envs)
        self._episode_start_steps = np.zeros(envs.num_envs, np.int64)
        self._action = np.zeros((envs.num_envs, envs.spaces.action_size), np.float32)
        self._state = np.zeros((envs.num_envs, policy.state_size), np.float32)
        compile = compile or functools.partial(Tape, module=policy)
        arrays = (envs.step_buffers.obs, self._state, self._action, envs.step_buffers.action)
        self._select_actions: Callable[[], None]
        if policy.device.type == "cuda":
            self._select_actions = DeviceActing(policy, *arrays, deterministic, compile)
        else:
            self._select_actions = compile(policy.make_action_function(*arrays, deterministic))

    def reset(self, seeds: Sequence[int]) -> None:
        """Start a new episode in every env."""
        self.envs.reset(seeds)
        for env in range(self.envs.num_envs):
            self._begin_episode(env)

    def collect(self, max_length: int | None = None) -> Steps:
        """Take `steps.length` steps of each env, or `max_length` if that is less. The next call overwrites them."""
        steps = self.steps if max_length is None else self.steps.head(min(max_length, self.steps.length))
        arrays, buffers, is_recurrent = steps.arrays, self.envs.step_buffers, self.policy.state_size > 0
        obs_pairs = [(arrays.obs[name], source) for name, source in buffers.obs.items()]
        next_obs_pairs = [(arrays.next_obs[name], source) for name, source in buffers.next_obs.items()]
        arrays.terminated[:] = arrays.truncated[:] = arrays.reset[:] = arrays.skipped[:] = False
        with torch.inference_mode():
            for step in range(arrays.length):
                for destination, source in obs_pairs:
                    destination[step] = source
                if is_recurrent:
                    arrays.state[step] = self._state
                self._select_actions()
                arrays.action[step] = self._action
                if is_recurrent:
                    arrays.next_state[step] = self._state
                events = self.envs.step()
                for destination, source in next_obs_pairs:
                    destination[step] = source
                arrays.reward[step] = buffers.reward
                self._scores += buffers.reward
                self.vector_steps += 1
                for event in events:
                    self._record_event(event, arrays, step)
        check_steps_finite(arrays, self.vector_steps - arrays.length, self._env_name)
        if self.clip_rewards:
            np.sign(arrays.reward, out=arrays.reward)
        return steps

    def pop_episodes(self) -> list[Episode]:
        """Return the episodes that have finished since the last call."""
        episodes, self.episodes = self.episodes, []
        return episodes

    def _record_event(self, event: DoneEvent, arrays: StepArrays, step: int) -> None:
        index = (step, event.env)
        arrays.terminated[index], arrays.truncated[index] = event.terminated, event.truncated
        arrays.reset[index], arrays.skipped[index] = event.reset, event.skipped
        if event.missing_info:
            for key in sorted(event.missing_info.keys() - self.envs.reported_info_keys):
                self.envs.reported_info_keys.add(key)
                log.warning(event.missing_info[key])
        if event.reset:
            if not event.skipped:
                length = int(self.vector_steps - self._episode_start_steps[event.env])
                self.episodes.append(Episode(event.env, float(self._scores[event.env]), length, event.info))
            self._begin_episode(event.env)

    def _begin_episode(self, env: int) -> None:
        self._scores[env] = self._state[env] = 0
        self._episode_start_steps[env] = self.vector_steps

    def state_dict(self) -> dict[str, Any]:
        """The keys are those of checkpoint format 1."""
        return {
            "envs": self.envs.state_dict(),
            "vector_steps": self.vector_steps,
            "scores": self._scores,
            "began_at": self._episode_start_steps,
            "state": self._state,
        }

    def load_state_dict(self, state: dict[str, Any], fresh_seeds: Sequence[int]) -> list[int]:
        """Return the indices of the envs whose episodes could not be restored. Those were reset with `fresh_seeds`."""
        self.vector_steps = state["vector_steps"]
        self._scores[:] = state["scores"]
        self._episode_start_steps[:] = state["began_at"]
        self._state[:] = state["state"]
        reasons = self.envs.load_state_dict(state["envs"], fresh_seeds)
        reason_by_env = {env: reason for env, reason in enumerate(reasons) if reason}
        for env in reason_by_env:
            self._begin_episode(env)
        if reason_by_env:
            log.warning(
                f"{len(reason_by_env)} of {self.envs.num_envs} envs start a new episode instead of resuming: "
                f"{'; '.join(sorted(set(reason_by_env.values())))}."
            )
        return list(reason_by_env)

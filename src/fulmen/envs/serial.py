"""Envs stepped one after another in this process."""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, override

import gymnasium as gym
import numpy as np

from fulmen.envs.base import DoneEvent, Envs, EnvState, ReplayResult, StepBuffers
from fulmen.envs.call_log import CallLog, MethodCall, replay_call
from fulmen.envs.closing import call_all_functions
from fulmen.envs.config import EnvConfig
from fulmen.envs.env_object import is_borrowed_object
from fulmen.envs.generators import EnvGenerators
from fulmen.envs.history import EpisodeHistory
from fulmen.envs.info_reader import InfoReader, convert_to_float
from fulmen.envs.old_gym import refuse_old_gym_error
from fulmen.envs.registry import is_stock_env
from fulmen.envs.seeding import find_spaces
from fulmen.envs.wrappers import check_has_method
from fulmen.errors import UsageError
from fulmen.seeds import derive_restart_seed
from fulmen.spaces import Arrays, Spaces

_group_by_env_id: "weakref.WeakValueDictionary[int, SerialEnvs]" = weakref.WeakValueDictionary()
"""The group that steps each open env of this process, by the `id` of the unwrapped env."""


def check_env_not_in_use(env: gym.Env[Any, Any]) -> None:
    if id(env.unwrapped) in _group_by_env_id:
        raise UsageError(
            f"The same object, {env.unwrapped}, would be stepped as two envs. An env factory must make a new env at "
            "each call, and evaluate_policy cannot step an env that is in training. To have Experience copy an env, "
            "pass the env itself instead of a function that returns it."
        )


class SerialEnvs(Envs):
    """`make_env(seed, fallback_limit)` constructs one env. Each env has its own state of the global generators."""

    def __init__(
        self,
        make_env: Callable[[int, int | None], gym.Env[Any, Any]],
        config: EnvConfig,
        spaces: Spaces,
        step_buffers: StepBuffers,
        call_log: CallLog,
    ) -> None:
        # The wrappers around a borrowed env are new, so all logged calls must be replayed.
        super().__init__(spaces, step_buffers, call_log, is_borrowed_object(config.id) and not config.wrappers)
        self.envs: list[gym.Env[Any, Any]] = []
        self._make_env = make_env
        self._info_reader = InfoReader(config, spaces, self.num_envs)
        self._is_replay_enabled = config.restore
        self._generators = EnvGenerators(self.num_envs)
        # Gymnasium's own envs use neither torch nor the global generators, so their steps skip the isolation.
        # With it, A2C on 8 CartPole envs with rollouts of 128 steps takes 19% longer end to end.
        self._is_isolated = bool(config.wrappers) or not is_stock_env(config.id)

    @override
    def _construct_envs(self, seeds: Sequence[int], fallback_limit: int | None) -> None:
        with self._generators:
            for index, seed in enumerate(seeds):
                # With `seed` itself, the first reset would repeat the constructor's draws.
                construction_seed = derive_restart_seed(seed, 0, 1)
                self._generators.seed_env(index, construction_seed)
                env = self._make_env(construction_seed, fallback_limit)
                _group_by_env_id[id(env.unwrapped)] = self
                self.envs.append(env)
        self._history = EpisodeHistory(self.envs, self.step_buffers, self._generators if self._is_isolated else None)

    @override
    def _close_envs(self) -> None:
        try:
            self._map_envs(lambda env: env.close())
        finally:
            for env in self.envs:
                _group_by_env_id.pop(id(env.unwrapped), None)
            self.envs = []

    def _map_envs[T](self, function: Callable[[gym.Env[Any, Any]], T]) -> list[T]:
        """Apply `function` to every env, also after it has raised for one."""

        def apply_function(index: int) -> T:
            self._generators.activate_env(index)
            return function(self.envs[index])

        with self._generators:
            return call_all_functions([functools.partial(apply_function, index) for index in range(len(self.envs))])

    @override
    def _reset_envs(self, seeds: Sequence[int]) -> None:
        with self._generators:
            for index, seed in enumerate(seeds):
                self._reset_env(index, seed)

    def _reset_env(self, index: int, seed: int | None = None) -> None:
        env = self.envs[index]
        if seed is not None:
            self._generators.seed_env(index, seed)
            for offset, space in enumerate(find_spaces(env)):
                space.seed(seed + 2 + offset)
            env.action_space.seed(seed + 1)
        elif self._is_isolated:
            self._generators.activate_env(index)
        self._history.record_origin(index, seed)
        obs, info = env.reset(seed=seed)
        self.spaces.write_observation(self.step_buffers.obs, index, obs, info or {})
        self._info_reader.read_reset(index, info or {})
        self._history.start_episode(index)

    @override
    def step(self) -> list[DoneEvent]:
        if not self._is_isolated:
            return self._step_envs(None)
        with self._generators:
            return self._step_envs(self._generators.activate_env)

    def _step_envs(self, activate_env: Callable[[int], None] | None) -> list[DoneEvent]:
        write_observation = self.spaces.write_observation
        next_obs, rewards = self.step_buffers.next_obs, self.step_buffers.reward
        self._history.record_actions()
        actions = self.spaces.unbatch_actions(self.step_buffers.action)
        events = []
        for index, (env, action) in enumerate(zip(self.envs, actions, strict=False)):
            if activate_env:
                activate_env(index)
            try:
                obs, reward, terminated, truncated, info = env.step(action)
            except ValueError as error:
                refuse_old_gym_error(error)
                raise
            rewards[index] = convert_to_float(reward, "reward")
            if terminated or truncated:
                write_observation(next_obs, index, obs, info or {}, True)
                events.append(self._info_reader.read_last_step(index, terminated, truncated, info or {}))
            else:
                write_observation(next_obs, index, obs, info or {})
                if info and (life_loss := self._info_reader.read_step(index, info)):
                    events.append(life_loss)
        if self._precision_check and self._precision_check.is_active:
            self._precision_check.add_observation(obs)  # of the last env
        for name, rows in next_obs.items():
            self.step_buffers.obs[name][...] = rows
        for event in events:
            if event.reset:
                self._reset_env(event.env)
        return events

    @override
    def _check_method(self, name: str) -> None:
        for env in self.envs:
            check_has_method(env, name)

    @override
    def _call_envs(self, call: MethodCall) -> list[Any]:
        if call.call_index is not None:
            self._history.record_call(call.call_index)
        return self._map_envs(functools.partial(_call_env, call=call))

    @override
    def _get_states(self) -> list[EnvState]:
        states: list[EnvState] = []
        with self._generators:
            for index in range(self.num_envs):
                self._generators.activate_env(index)
                states.append(self._history.state_dict(index) | {"info_sums": dict(self._info_reader.sums[index])})
        return states

    @override
    def _replay_episodes(
        self, states: Sequence[Any], restart_seeds: Sequence[int], calls: Sequence[MethodCall]
    ) -> ReplayResult:
        result = ReplayResult([], {})
        with self._generators:
            for index, (state, restart_seed) in enumerate(zip(states, restart_seeds, strict=True)):
                self._generators.activate_env(index)
                queue = _CallQueue(self.envs[index], calls, state.get("call_steps", {}), result.call_errors)
                failure_reason = self._replay_episode(index, state, queue)
                if failure_reason and queue.calls:
                    self._reset_env(index, restart_seed)
                    queue.replay_remaining_calls()
                self._history.load_env_state(index, state["state"])
                if failure_reason:
                    self._reset_env(index, restart_seed)
                else:
                    self._history.load_state_dict(index, state)
                    sums, saved_sums = self._info_reader.sums[index], state.get("info_sums", {})
                    sums.update({key: saved_sums[key] for key in sums.keys() & saved_sums.keys()})
                result.failure_reasons.append(failure_reason)
        return result

    def _replay_episode(self, index: int, state: dict[str, Any], queue: "_CallQueue") -> str | None:
        """Return None if the env has reached the saved observation, and otherwise the reason why not."""
        env, origin = self.envs[index], state["origin"]
        if not self._is_replay_enabled:
            return "env.restore is false"
        if env.spec and env.spec.nondeterministic:
            return "the env is registered as non-deterministic"
        if state["actions"] is None:
            return f"the episode is longer than the {self._history.capacity:,} steps that are logged"
        self._reset_env(index, origin["seed"])
        has_earlier_calls = queue.replay_calls_until(-1)
        if "rng" in origin:
            self._history.restore_origin(index, origin)
            self._reset_env(index)
        elif has_earlier_calls:
            self._reset_env(index, origin["seed"])
        if not self._is_observation_equal(index, state["first_obs"]):
            return "the replayed first observation differs from the saved one"
        for step_count, action in enumerate(self.spaces.unbatch_actions(state["actions"])):
            queue.replay_calls_until(step_count)
            obs, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                return "the replayed episode ended before its last logged action"
            self.spaces.write_observation(self.step_buffers.obs, index, obs, info or {})
            self._info_reader.read_step(index, info or {})
        queue.replay_remaining_calls()
        if not self._is_observation_equal(index, state["obs"]):
            return "the replayed last observation differs from the saved one"
        return None

    def _is_observation_equal(self, index: int, obs: Arrays) -> bool:
        return all(np.array_equal(self.step_buffers.obs[name][index], row[0]) for name, row in obs.items())


def _call_env(env: gym.Env[Any, Any], call: MethodCall) -> Any:
    return env.get_wrapper_attr(call.name)(*call.args, **call.kwargs)


class _CallQueue:
    """The logged calls that are still to be replayed on one env.

    `call_steps` maps the `call_index` of each call within the env's episode to the number of steps before it.
    """

    def __init__(
        self, env: gym.Env[Any, Any], calls: Sequence[MethodCall], call_steps: dict[Any, int], errors: dict[str, str]
    ) -> None:
        self.calls = collections.deque(calls)
        self._env, self._call_steps, self._errors = env, call_steps, errors

    def replay_calls_until(self, step_count: float) -> bool:
        """Replay the calls made within `step_count` steps, or with -1 before the episode. Return whether any was."""
        initial_length = len(self.calls)
        while self.calls and self._call_steps.get(self.calls[0].call_index, -1) <= step_count:
            replay_call(self.calls.popleft(), functools.partial(_call_env, self._env), self._errors)
        return len(self.calls) < initial_length

    def replay_remaining_calls(self) -> None:
        self.replay_calls_until(float("inf"))

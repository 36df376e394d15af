"""The interface between the collector and a group of envs, however they are stepped."""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.envs.call_log import CallLog, MethodCall, replay_call, warn_replay_failed
from fulmen.errors import UsageError
from fulmen.spaces import Arrays, Spaces
from fulmen.spaces.precision import PrecisionCheck

type EnvState = dict[str, Any] | None
"""One env's part of a checkpoint, or None for an env whose episodes cannot be replayed."""

_RESERVED_METHODS = ("reset", "step", "close")


class DoneEvent(NamedTuple):
    """A termination, truncation or reset of one env in the last step."""

    env: int
    terminated: bool
    truncated: bool
    info: Mapping[str, float] = {}
    """The values of `env.log_info` and the sums of `env.log_info_sum`."""
    reset: bool = True
    """False if only a life was lost, and the episode continues."""
    skipped: bool = False
    """The env used the step for its autoreset and ignored the action."""
    missing_info: Mapping[str, str] = {}
    """A warning for each logged key that the info lacks. Only the first episode has these."""


class StepBuffers(NamedTuple):
    """Preallocated arrays for the actions and the results of a step, with one row per env."""

    action: Arrays
    obs: Arrays
    next_obs: Arrays
    reward: np.ndarray


def allocate_step_buffers(spaces: Spaces, num_envs: int, make_zeros: Callable[..., Any] = np.zeros) -> StepBuffers:
    action, obs, next_obs = (
        {part.name: make_zeros((num_envs, *part.shape), part.dtype) for part in parts}
        for parts in (spaces.action_parts, spaces.stored_parts, spaces.stored_parts)
    )
    return StepBuffers(action, obs, next_obs, make_zeros((num_envs,), np.dtype(np.float64)))


class ReplayResult(NamedTuple):
    failure_reasons: list[str | None]
    """Per env: None if its episode was restored, and otherwise why it started a new one."""
    call_errors: dict[str, str]
    """By method name, the errors that replayed calls raised."""


class EnvGroup(abc.ABC):
    """Envs that reset themselves when an episode ends. `Envs` steps them on arrays, and `BatchedEnvs` on tensors.

    The calls in `call_log` are replayed on new envs. If `is_borrowed`, the user owns the envs, and only the calls from
    `call_log.applied_count` on are replayed.
    """

    may_skip = False
    """Whether `step` can report skipped steps."""

    def __init__(self, spaces: Spaces, num_envs: int, call_log: CallLog, is_borrowed: bool = False) -> None:
        self.spaces, self.num_envs, self.call_log, self.is_borrowed = spaces, num_envs, call_log, is_borrowed
        self._is_constructed = self._is_reset = False
        self._pending_calls: list[MethodCall] = []

    @property
    def seed_count(self) -> int:
        """The number of seeds that the methods take."""
        return self.num_envs

    def construct_envs(self, seeds: Sequence[int], fallback_limit: int | None = None) -> None:
        """Construct the envs, each under its seed, unless they exist. Otherwise `reset` does, with its own seeds.

        Envs with no time limit of their own are truncated after `fallback_limit` steps of an episode.
        """
        if self._is_constructed:
            return
        self._construct_envs(seeds, fallback_limit)
        self._is_constructed = True
        calls = self.call_log.list_calls(self.call_log.applied_count if self.is_borrowed else 0)
        initial_calls = list(itertools.takewhile(lambda call: call.is_outside_training, calls))
        self._pending_calls = calls[len(initial_calls) :]
        self.call_log.applied_count = self.call_log.call_count
        self._replay_calls(initial_calls)

    def discard_envs(self) -> None:
        """Close the envs but keep their workers, so that `construct_envs` can make new ones."""
        self._is_constructed = self._is_reset = False
        self._close_envs()

    def reset(self, seeds: Sequence[int]) -> None:
        self.construct_envs(seeds)
        self._reset_envs(seeds)
        self._is_reset = True
        if calls := self._take_pending_calls():  # these were made on envs that had been reset, and may rely on that
            self._replay_calls(calls)
            self._reset_envs(seeds)

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method `name` of each env, or of its outermost wrapper that has one, and return the results."""
        if not isinstance(name, str):
            raise UsageError(f"call_env_method takes the method's name as a string, but got {name!r:.80}.")
        if name in _RESERVED_METHODS:
            raise UsageError(f"Fulmen calls the envs' {name}() itself, and another call would corrupt their episodes.")
        self.construct_envs(range(self.num_envs))
        is_outside_training = not self._is_reset
        if self._pending_calls:
            self.reset(range(self.num_envs))
        self._check_method(name)
        call = self.call_log.append_call(name, args, kwargs, is_outside_training)
        try:
            return self._call_envs(call)
        except Exception:
            self.call_log.remove_last_call(call)  # otherwise every replay would raise again
            raise
        finally:
            self.call_log.applied_count = self.call_log.call_count

    def state_dict(self) -> list[EnvState]:
        """Return plain data, one item per env or batch, from which `load_state_dict` restores the running episodes."""
        return [state and state | {"call_count": self.call_log.call_count} for state in self._get_states()]

    def load_state_dict(self, states: Sequence[EnvState], restart_seeds: Sequence[int]) -> list[str | None]:
        """Return, per env, None if its episode was restored, and otherwise why it started a new one."""
        if states[0] is None:
            self.reset(restart_seeds)
            return ["ALE games and vector envs cannot be replayed"] * self.num_envs
        self.construct_envs(restart_seeds)
        calls, saved_call_count = self._take_pending_calls(), states[0].get("call_count", 0)
        saved_calls = [call for call in calls if (call.call_index or 0) < saved_call_count]
        result = self._replay_episodes(states, restart_seeds, saved_calls)
        self._is_reset = True
        warn_replay_failed(result.call_errors)
        self._replay_calls(calls[len(saved_calls) :])
        return result.failure_reasons

    def close(self) -> None:
        """Close every env, and then raise the first error of an env's `close`, if there was one."""
        self.discard_envs()

    def _take_pending_calls(self) -> list[MethodCall]:
        calls, self._pending_calls = self._pending_calls, []
        return calls

    def _replay_calls(self, calls: Sequence[MethodCall]) -> None:
        errors: dict[str, str] = {}
        for call in calls:
            replay_call(call, self._call_envs, errors)
        warn_replay_failed(errors)

    def _construct_envs(self, seeds: Sequence[int], fallback_limit: int | None) -> None:  # noqa: B027
        pass

    def _close_envs(self) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def _reset_envs(self, seeds: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def _check_method(self, name: str) -> None:
        """Raise a `UsageError` if an env has no method `name`."""

    @abc.abstractmethod
    def _call_envs(self, call: MethodCall) -> list[Any]: ...

    def _get_states(self) -> list[EnvState]:
        return [None] * self.num_envs

    def _replay_episodes(
        self, states: Sequence[Any], restart_seeds: Sequence[int], calls: Sequence[MethodCall]
    ) -> ReplayResult:
        """An adapter whose `_get_states` returns states implements this."""
        raise NotImplementedError


class Envs(EnvGroup):
    """Envs on the host.

    `step` reads `step_buffers.action`. It writes the step's outcome to `next_obs` and `reward`, and the observation
    to act on next to `obs`, which differs from `next_obs` only after a reset.
    """

    def __init__(self, spaces: Spaces, step_buffers: StepBuffers, call_log: CallLog, is_borrowed: bool = False) -> None:
        super().__init__(spaces, len(step_buffers.reward), call_log, is_borrowed)
        self.step_buffers = step_buffers
        self.reported_info_keys: set[str] = set()
        """The keys of `DoneEvent.missing_info` whose warning has been shown."""
        self._precision_check: PrecisionCheck | None = None

    def check_precision(self, is_normalized: bool) -> None:
        """Make the next steps raise a `UsageError` for an observation part whose changes round to 0 in float32."""
        self._precision_check = PrecisionCheck(self.spaces.observed_parts, is_normalized)

    @abc.abstractmethod
    def step(self) -> list[DoneEvent]: ...

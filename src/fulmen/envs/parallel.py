"""Envs stepped at the same time by worker processes, which write their results into shared memory."""

import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, override

import numpy as np

from fulmen.envs.base import DoneEvent, Envs, EnvState, ReplayResult, StepBuffers, allocate_step_buffers
from fulmen.envs.call_log import CallLog, MethodCall
from fulmen.envs.closing import call_all_functions
from fulmen.envs.worker import Worker
from fulmen.functional.tree import map_leaves
from fulmen.spaces import Spaces

MIN_WORKERS = 16  # more than the cores, since many slow envs are I/O-bound
_CLOSE_TIMEOUT_SECONDS = 30
_BUSY_TIMEOUT_SECONDS = 3  # for a worker that is still inside an earlier call, and for the exit after `close`


class _SharedArray:
    """An array of zeros that a child process receives without a copy."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.memory: Any = multiprocessing.RawArray("b", math.prod(shape) * dtype.itemsize)

    def get_view(self) -> np.ndarray:
        return np.frombuffer(self.memory, self.dtype).reshape(self.shape)


class ParallelEnvs(Envs):
    """`make_group` makes the envs of one worker, over its rows of the step buffers. The constructor starts the workers.

    Each hook of `Envs` is forwarded to the groups. The call log stays in this process.
    """

    def __init__(
        self, make_group: Callable[[StepBuffers], Envs], spaces: Spaces, num_envs: int, call_log: CallLog
    ) -> None:
        shared_buffers = allocate_step_buffers(spaces, num_envs, _SharedArray)
        super().__init__(spaces, map_leaves(_SharedArray.get_view, shared_buffers), call_log)
        worker_count = min(num_envs, max(MIN_WORKERS, os.cpu_count() or 1))
        boundaries = [num_envs * index // worker_count for index in range(worker_count + 1)]
        self._env_slices = [slice(*pair) for pair in itertools.pairwise(boundaries)]
        factory = functools.partial(_make_worker_group, make_group)
        self.workers = [Worker(index, factory, shared_buffers, rows) for index, rows in enumerate(self._env_slices)]

    @override
    def _construct_envs(self, seeds: Sequence[int], fallback_limit: int | None) -> None:
        self._call_workers("_construct_envs", seeds, fallback_limit=fallback_limit)

    @override
    def check_precision(self, is_normalized: bool) -> None:
        self._call_workers("check_precision", is_normalized=is_normalized)

    @override
    def _close_envs(self) -> None:
        self._call_workers("_close_envs")

    @override
    def _reset_envs(self, seeds: Sequence[int]) -> None:
        self._call_workers("_reset_envs", seeds)

    @override
    def step(self) -> list[DoneEvent]:
        groups = zip(self._env_slices, self._call_workers("step"), strict=True)
        return [event._replace(env=rows.start + event.env) for rows, events in groups for event in events]

    @override
    def _check_method(self, name: str) -> None:
        self._call_workers("_check_method", name=name)

    @override
    def _call_envs(self, call: MethodCall) -> list[Any]:
        return list(itertools.chain(*self._call_workers("_call_envs", call=call)))

    @override
    def _get_states(self) -> list[EnvState]:
        return list(itertools.chain(*self._call_workers("_get_states")))

    @override
    def _replay_episodes(
        self, states: Sequence[Any], restart_seeds: Sequence[int], calls: Sequence[MethodCall]
    ) -> ReplayResult:
        merged = ReplayResult([], {})
        for result in self._call_workers("_replay_episodes", states, restart_seeds, calls=calls):
            merged.failure_reasons.extend(result.failure_reasons)
            merged.call_errors.update(result.call_errors)
        return merged

    def _call_workers(self, method: str, *per_env_arguments: Sequence[Any], **kwargs: Any) -> list[Any]:
        """Each worker gets its own envs' items of `per_env_arguments`, and all of `kwargs`."""
        for worker, rows in zip(self.workers, self._env_slices, strict=True):
            worker.send_call(method, [values[rows] for values in per_env_arguments], kwargs)
        return [worker.receive_result() for worker in self.workers]

    @override
    def close(self) -> None:
        workers, self.workers = self.workers, []
        with contextlib.ExitStack() as stack:
            is_busy = any(worker.pending_replies for worker in workers)
            deadline = time.monotonic() + (_BUSY_TIMEOUT_SECONDS if is_busy else _CLOSE_TIMEOUT_SECONDS)
            for worker in workers:
                stack.callback(worker.kill)
                worker.send_call("close", [], {})
            closed_workers = [worker for worker in workers if worker.wait_for_reply(_get_seconds_until(deadline))]
            deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
            try:
                call_all_functions([worker.receive_result for worker in closed_workers])
            finally:
                for worker in closed_workers:
                    worker.process.join(_get_seconds_until(deadline))


def _get_seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _make_worker_group(make_group: Callable[[StepBuffers], Envs], shared_buffers: StepBuffers, rows: slice) -> Envs:
    return make_group(map_leaves(lambda array: array.get_view()[rows], shared_buffers))

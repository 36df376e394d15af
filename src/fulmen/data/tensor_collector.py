"""The loop that steps batched envs with a policy and records the steps, in tensor code on the policy's device."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen.buffers.steps import Steps
from fulmen.compilation.executor import ExecutionMode, Executor
from fulmen.data.collector import Episode
from fulmen.data.episode_totals import EpisodeTotals
from fulmen.data.step_checks import BatchedStepChecker
from fulmen.envs.batched import BatchedEnvs, StepResult
from fulmen.envs.frame_stack import repeat_first_frame, stack_frames
from fulmen.envs.tensor_reader import Tensors
from fulmen.functional.tree import map_leaves
from fulmen.nn.policy import Policy

log = logging.getLogger(__name__)

_MAX_CAPTURED_STEPS = 128
_MAX_CHANGE_COUNT = 3


class TensorCollector:
    """`Collector`, for `BatchedEnvs`. It reads the device once per `collect`, to check the steps.

    `executor` compiles acting, stepping and storing into one graph if the envs' step is pure. Otherwise it compiles
    acting and storing separately, and the step is called as it is.
    """

    def __init__(
        self,
        envs: BatchedEnvs,
        policy: Policy,
        storage: Steps | int,
        *,
        clip_rewards: bool = False,
        deterministic: bool = False,
        randomize_episode_ages: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self.envs, self.policy, self.device = envs, policy, policy.device
        self.clip_rewards, self.deterministic = clip_rewards, deterministic
        self.randomize_episode_ages = randomize_episode_ages
        if isinstance(storage, int):
            storage = Steps.allocate(envs.spaces, storage, envs.num_envs, policy.state_size, self.device)
        self.steps = storage
        self.vector_steps = 0
        self.episodes = EpisodeTotals(envs, self.device)
        self.checker = BatchedStepChecker(envs.name, envs.spaces, self.device)
        self._obs = {name: torch.zeros_like(part[0]) for name, part in storage.obs.items()}
        self._state = torch.zeros_like(storage.state[0])
        self._step_index = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._executor = executor if executor and executor.mode is not ExecutionMode.EAGER else None
        self._take_steps: Callable[[int], None] | None = None
        self._steps_per_call = storage.length
        self._traced_constants: Hashable = None
        self._change_count = 0

    def reset(self, seeds: Sequence[int]) -> None:
        """Start a new episode in every env."""
        self.envs.reset(seeds)
        self._begin_episodes()

    def _begin_episodes(self) -> None:
        if self.randomize_episode_ages:
            self.envs.randomize_episode_ages()
        self.episodes.begin_episodes(self.randomize_episode_ages)
        map_leaves(Tensor.copy_, self._obs, repeat_first_frame(self.envs.spaces, self.envs.initial_obs))
        self._state.zero_()

    def collect(self, max_length: int | None = None) -> Steps:
        """Take `steps.length` steps of each env, or `max_length` if that is less. The next call overwrites them."""
        steps = self.fill_steps(max_length)
        self.checker.check_steps(steps, self.vector_steps - steps.length)
        if self.clip_rewards:
            steps.reward.sign_()
        return steps

    @torch.no_grad()
    def fill_steps(self, max_length: int | None = None) -> Steps:
        """The part of `collect` that reads nothing from the device."""
        steps = self.steps if max_length is None else self.steps.head(min(max_length, self.steps.length))
        if self._take_steps is None or self._has_stale_trace():
            self._take_steps = self._compile_steps()
        self._step_index.zero_()
        call_count, remaining_count = divmod(steps.length, self._steps_per_call)
        for step_count in [self._steps_per_call] * call_count + [1] * remaining_count:
            self._take_steps(step_count)
        self.vector_steps += steps.length
        return steps

    def pop_episodes(self) -> list[Episode]:
        """Return the episodes that ended in the last `collect`, which must have taken one step."""
        return self.episodes.pop_episodes()

    def pop_metrics(self) -> dict[str, tuple[float, int]]:
        """Return, by metric name, the sum and the count of the values since the last call."""
        return self.episodes.pop_metrics() | self.envs.pop_logged_terms()

    # One step.

    def _run_steps(self, select_actions: Callable[..., Any], record_step: Callable[..., None], step_count: int) -> None:
        for _ in range(step_count):
            action, env_action, next_state = select_actions()
            if self.envs.device == self.device:
                result = self.envs.step(env_action)
            else:
                result = _move_tensors(self.envs.step(_move_tensors(env_action, self.envs.device)), self.device)
            record_step(action, next_state, result)

    def _select_actions(self) -> tuple[Tensor, Tensors, Tensor]:
        return self.policy(self.checker.clamp_observation(self._obs), self._state, self.deterministic)

    def _record_step(self, action: Tensor, next_state: Tensor, result: StepResult) -> None:
        result = stack_frames(self.envs.spaces, self._obs, result)
        ended = result.terminated | result.truncated
        row = {
            "obs": self._obs,
            "action": action,
            "reward": result.reward,
            "next_obs": self.checker.complete_final_mask(result.next_obs),
            "terminated": result.terminated,
            "truncated": result.truncated,
            "reset": ended,
        }
        if result.skipped is not None:
            row["skipped"] = result.skipped
        if self.policy.state_size:
            row |= {"state": self._state, "next_state": next_state}
        for field, values in row.items():
            map_leaves(self._write_row, getattr(self.steps, field), values)
        self._step_index += 1
        self.episodes.add_step(result, ended)
        map_leaves(Tensor.copy_, self._obs, result.obs)
        if self.policy.state_size:
            self._state.copy_(next_state.masked_fill(ended[:, None], 0))

    def _write_row(self, destination: Tensor, values: Tensor) -> None:
        destination.index_put_((self._step_index,), values)

    # Compilation.

    def _compile_steps(self) -> Callable[[int], None]:
        """Return a function that takes a number of steps."""
        executor, self._steps_per_call, self._traced_constants = self._executor, self.steps.length, None
        run_eagerly = functools.partial(self._run_steps, self._select_actions, self._record_step)
        if executor is None or executor.mode not in (ExecutionMode.TRACED, ExecutionMode.CAPTURED):
            return run_eagerly
        if self.envs.has_pure_step:
            if not (cause := self._find_untraceable_cause()):
                self._steps_per_call = self._choose_steps_per_call(executor)
                self._traced_constants = self.envs.describe_constants()
                return executor.compile_graph(run_eagerly)
            log.warning(f"Running {self.envs.name} without compilation, which is slower: {cause}.")
        return functools.partial(
            self._run_steps, executor.compile_graph(self._select_actions), executor.compile_graph(self._record_step)
        )

    def _find_untraceable_cause(self) -> str | None:
        if self._change_count > _MAX_CHANGE_COUNT:
            return (
                f"its attributes changed {self._change_count} times (limit: {_MAX_CHANGE_COUNT}). Keep values that "
                "change in tensors, and change those in place"
            )
        return self.envs.find_untraceable_cause()

    def _has_stale_trace(self) -> bool:
        is_stale = self._traced_constants is not None and self._traced_constants != self.envs.describe_constants()
        self._change_count += is_stale
        return is_stale

    def _choose_steps_per_call(self, executor: Executor) -> int:
        """Return a divisor of the record's length, so that one graph serves a whole rollout.

        Inductor compiles each step of a graph anew, and copies the whole record between two of them.
        """
        limit = _MAX_CAPTURED_STEPS if executor.mode is ExecutionMode.CAPTURED and not executor.use_triton else 1
        return max(count for count in range(1, limit + 1) if self.steps.length % count == 0)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        return {
            "batched_envs": self.envs.state_dict(),
            "vector_steps": self.vector_steps,
            "episodes": self.episodes.state_dict(),
            **map_leaves(lambda tensor: tensor.to("cpu", copy=True), {"obs": self._obs, "state": self._state}),
        }

    def load_state_dict(self, state: dict[str, Any], fresh_seeds: Sequence[int]) -> list[int]:
        """Return the indices of the envs whose episodes could not be restored, which are all or none."""
        self.vector_steps = state["vector_steps"]
        reason, *_ = self.envs.load_state_dict(state["batched_envs"], fresh_seeds)
        if reason:
            log.warning(f"The envs start new episodes instead of resuming: {reason}.")
            self._begin_episodes()
            return list(range(self.envs.num_envs))
        self.episodes.load_state_dict(state["episodes"])
        map_leaves(Tensor.copy_, (self._obs, self._state), (state["obs"], state["state"]))
        return []


def _move_tensors[Record](record: Record, device: torch.device) -> Record:
    return map_leaves(lambda tensor: tensor.to(device), record)

"""The adapter for a `TensorEnv`: it adds resets, the time limit and checkpoints, in tensor code."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, override

import torch
from torch import Tensor

from fulmen.envs.base import EnvState, ReplayResult
from fulmen.envs.batched import BatchedEnvs, StepResult
from fulmen.envs.call_log import CallLog, MethodCall, replay_call
from fulmen.envs.config import EnvConfig
from fulmen.envs.env_attributes import describe_attributes, move_attributes
from fulmen.envs.tensor_env import TensorEnv, call_transition
from fulmen.envs.tensor_reader import Tensors, select_rows
from fulmen.envs.wrappers import FALLBACK_TRUNCATED, check_has_method
from fulmen.errors import UsageError, format_name_suggestion
from fulmen.functional.dtypes import get_torch_dtype
from fulmen.functional.tree import map_leaves
from fulmen.spaces import MASK, Spaces
from fulmen.spaces.actions import compute_box_scale


class TensorEnvs(BatchedEnvs):
    """`make_env` constructs the user's env. Its random numbers are those of the run, so `reset` ignores its seeds."""

    has_pure_step = True
    env: TensorEnv

    def __init__(
        self,
        make_env: Callable[[], TensorEnv],
        name: str,
        config: EnvConfig,
        spaces: Spaces,
        device: torch.device,
        call_log: CallLog,
    ) -> None:
        super().__init__(name, config, spaces, device, call_log)
        self._make_env, self._info_keys = make_env, tuple(dict.fromkeys(self.last_step_keys + self.summed_keys))
        self._fallback_limit: int | None = None
        self._state: Any = None
        self._ages = torch.zeros(self.num_envs, dtype=torch.int64, device=device)

    @override
    def _construct_envs(self, seeds: Sequence[int], fallback_limit: int | None) -> None:
        self.env, self._state = self._make_env(), None
        move_attributes(self.env, self.device)
        self._fallback_limit = None if self.env.max_episode_steps else fallback_limit
        if self._fallback_limit and FALLBACK_TRUNCATED not in self.last_step_keys:
            self.last_step_keys += (FALLBACK_TRUNCATED,)

    @override
    @torch.no_grad()
    def _reset_envs(self, seeds: Sequence[int]) -> None:
        state = self._sample_state()
        if self._state is None:
            self._state = map_leaves(lambda leaf: leaf.clone(memory_format=torch.contiguous_format), state)
        else:  # a graph may refer to these tensors
            map_leaves(Tensor.copy_, self._state, state)
        self._ages.zero_()
        self.initial_obs = self._compute_observation(state)

    def _sample_state(self) -> Any:
        def read_leaf(leaf: Any) -> Tensor:
            row_shape = tuple(leaf.shape[1:]) if isinstance(leaf, Tensor) else ()
            return self.reader.read_tensor(leaf, "initial state", row_shape)

        state = self.env.sample_initial_state(self.num_envs)
        return read_leaf(None) if state is None else map_leaves(read_leaf, state)

    def _compute_observation(self, state: Any) -> Tensors:
        return self.reader.read_observation(self.env.compute_observation(state))

    @override
    def step(self, action: Tensors) -> StepResult:
        result, state, ages = self._compute_step(action)
        map_leaves(Tensor.copy_, (self._state, self._ages), (state, ages))
        return result

    def _compute_step(self, action: Tensors) -> tuple[StepResult, Any, Tensor]:
        """Every env gets a new initial state, which it takes if its episode has ended. So all shapes are fixed."""
        reader, state = self.reader, map_leaves(Tensor.clone, self._state)  # the results may be views of `state`
        next_state, reward, terminated, info = call_transition(self.env, state, self.nest_action(action))
        next_state = self._read_next_state(next_state)
        reward, terminated = reader.read_numbers(reward, "reward"), reader.read_flags(terminated, "terminated flag")
        next_obs, logged_values = self._compute_observation(next_state), self._read_info(info)

        ages, time_limit = self._ages + 1, self.env.max_episode_steps or self._fallback_limit
        truncated = ages >= time_limit if time_limit else torch.zeros_like(terminated)
        if self._fallback_limit:
            logged_values[FALLBACK_TRUNCATED] = (truncated & ~terminated).float()
        ended = terminated | truncated
        initial_state, reset_rows = self._sample_state(), functools.partial(select_rows, ended)
        obs = map_leaves(reset_rows, self._compute_observation(initial_state), next_obs)
        result = StepResult(obs, next_obs, reward, terminated, truncated, logged_values)
        return result, map_leaves(reset_rows, initial_state, next_state), ages.masked_fill(ended, 0)

    def _read_next_state(self, next_state: Any) -> Any:
        def read_leaf(current: Tensor, leaf: Any) -> Tensor:
            tensor = self.reader.read_tensor(leaf, "next state", tuple(current.shape[1:]))
            if not torch.can_cast(tensor.dtype, current.dtype):
                raise UsageError(
                    f"The next state of {self.name} has the dtype {tensor.dtype}, but its initial state has "
                    f"{current.dtype}."
                )
            return tensor.to(current.dtype)

        if isinstance(self._state, dict) and not (isinstance(next_state, dict) and set(next_state) == set(self._state)):
            found = f"has the keys {list(next_state)}" if isinstance(next_state, dict) else "is not a dict"
            raise UsageError(f"The next state of {self.name} {found}, but its initial state has {list(self._state)}.")
        return map_leaves(read_leaf, self._state, next_state)

    def _read_info(self, info: dict[str, Any]) -> Tensors:
        for key in self._info_keys:
            if key not in info:
                setting = "env.log_info" if key in self.last_step_keys else "env.log_info_sum"
                advice = format_name_suggestion(key, info) or "Return a dict as the fourth value of compute_transition."
                raise UsageError(f"{setting}={key}, but the info of {self.name} has no such key. {advice}")
        return {key: self.reader.read_numbers(info[key], f"info[{key!r}]") for key in self._info_keys}

    @override
    def randomize_episode_ages(self) -> None:
        if not self.env.max_episode_steps:
            raise UsageError(
                f"env.randomize_episode_ages needs a time limit, but {self.name} has no max_episode_steps."
            )
        self._ages.random_(self.env.max_episode_steps)

    @override
    @torch.no_grad()
    def find_untraceable_cause(self) -> str | None:
        """Compute one step twice. A trace would freeze a Python attribute or a random number from outside PyTorch."""
        action, results, constants = self._make_trial_action(), [], []
        for _ in range(2):
            with _fork_torch_rng(self.device):
                results.append(self._compute_step(map_leaves(Tensor.clone, action)))
            constants.append(self.describe_constants())
        if changed_names := [name for name, _ in set(constants[1]) - set(constants[0])]:
            return f"its step changes the attribute {min(changed_names)}, which must be part of the state"
        differences: list[Tensor] = []
        map_leaves(lambda first, second: differences.append((first != second) & (first == first)), *results)
        if self.device.type != "meta" and any(difference.any() for difference in differences):
            return "its step has inputs other than the state, the action and PyTorch's default generator"
        return None

    def _make_trial_action(self) -> Tensors:
        """Return the centre of each Box, and the first value of each discrete element that the mask allows."""
        masks: Iterator[Tensor] = iter(())
        action = {}
        if self.spaces.masks:
            with _fork_torch_rng(self.device):
                mask = self._compute_observation(self._state)[MASK]
            masks = iter(mask.split(self.spaces.masks.choice_counts.tolist(), 1))
        for part in self.spaces.action_parts:
            row = torch.from_numpy(compute_box_scale(part)[0] if part.is_box else part.low)
            dtype = get_torch_dtype(part.dtype) if part.is_box else torch.int64
            rows = row.to(self.device, dtype).expand(self.num_envs, -1)
            if self.spaces.masks and not part.is_box:
                rows = rows + torch.stack([next(masks).int().argmax(1) for _ in range(part.size)], 1)
            action[part.name] = rows.reshape(self.num_envs, *part.shape)
        return action

    @override
    def describe_constants(self) -> tuple[tuple[str, Hashable], ...]:
        return describe_attributes(self.env)

    @override
    def _check_method(self, name: str) -> None:
        check_has_method(self.env, name)

    @override
    def _call_envs(self, call: MethodCall) -> list[Any]:
        return [getattr(self.env, call.name)(*call.args, **call.kwargs)]

    @override
    def _get_states(self) -> list[EnvState]:
        leaves: list[Tensor] = []
        map_leaves(lambda leaf: leaves.append(leaf.to("cpu", copy=True)), (self._state, self._ages))
        return [{"tensors": leaves}]

    @override
    def _replay_episodes(
        self, states: Sequence[Any], restart_seeds: Sequence[int], calls: Sequence[MethodCall]
    ) -> ReplayResult:
        call_errors: dict[str, str] = {}
        for call in calls:
            replay_call(call, self._call_envs, call_errors)
        self._reset_envs(restart_seeds)
        leaves: list[Tensor] = []
        map_leaves(leaves.append, (self._state, self._ages))
        saved_leaves = states[0]["tensors"]
        if [(leaf.shape, leaf.dtype) for leaf in leaves] != [(leaf.shape, leaf.dtype) for leaf in saved_leaves]:
            return ReplayResult([f"the state of {self.name} has other shapes than the saved one"], call_errors)
        for leaf, saved_leaf in zip(leaves, saved_leaves, strict=True):
            leaf.copy_(saved_leaf)
        return ReplayResult([None], call_errors)


def _fork_torch_rng(device: torch.device) -> AbstractContextManager[Any]:
    """NumPy's and Python's generators must advance, so that a step which draws from them is noticed."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])

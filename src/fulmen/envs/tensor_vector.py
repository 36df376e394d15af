"""The adapter for a Gymnasium vector env of tensors, in any autoreset mode and on any device."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any, override

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from fulmen.envs.base import EnvState, ReplayResult
from fulmen.envs.batched import BatchedEnvs, StepResult
from fulmen.envs.call_log import CallLog, MethodCall, replay_call
from fulmen.envs.config import EnvConfig
from fulmen.envs.generators import EnvGenerators
from fulmen.envs.simulator_info import InfoValues, LoggedTerms
from fulmen.envs.tensor_reader import Tensors
from fulmen.envs.vector_api import (
    call_vector_method,
    check_vector_method,
    describe_missing_final_observations,
    find_mask_function,
    get_autoreset_mode,
    get_final_observations,
    get_vector_env_name,
    get_vector_env_state,
    load_vector_env_state,
    randomize_vector_episode_ages,
)
from fulmen.errors import UsageError
from fulmen.functional.dtypes import get_torch_dtype
from fulmen.functional.tree import map_leaves
from fulmen.spaces import MASK, Spaces

log = logging.getLogger(__name__)


class TensorVectorEnvs(BatchedEnvs):
    """The env may reuse each tensor that it returns, so `step` copies them into a record of its own.

    `close` leaves `vector_env` open.
    """

    def __init__(
        self,
        vector_env: VectorEnv[Any, Any, Any],
        config: EnvConfig,
        spaces: Spaces,
        device: torch.device,
        call_log: CallLog,
    ) -> None:
        super().__init__(get_vector_env_name(vector_env), config, spaces, device, call_log, is_borrowed=True)
        self.vector_env, self.autoreset_mode = vector_env, get_autoreset_mode(vector_env)
        self.may_skip = self.autoreset_mode is AutoresetMode.NEXT_STEP
        self._reset_options = config.reset_options
        self._get_masks = find_mask_function(vector_env, config.mask_method) if spaces.mask_in_info else None
        self._generators = EnvGenerators(1)  # the sub-envs share one state
        self._info_values = InfoValues(self.reader, self.last_step_keys, self.summed_keys)
        self._logged_terms = LoggedTerms()
        self._action_dtypes = {part.name: get_torch_dtype(part.dtype) for part in spaces.action_parts}
        self._result = self._allocate_result()
        self._is_resetting = torch.zeros_like(self._result.terminated)
        """The envs that will use the next step for their autoreset."""
        self._has_used_fallback = torch.zeros_like(self._result.terminated)
        self._has_final_observations = self._has_reported_fallback = False

    def _allocate_result(self) -> StepResult:
        def allocate_rows(dtype: torch.dtype, *row_shape: int) -> Tensor:
            return torch.zeros(self.num_envs, *row_shape, dtype=dtype, device=self.device)

        spaces = self.spaces
        frame_shapes = {part.name: part.shape for part in spaces.stored_parts}
        if spaces.frame_stack > 1:
            frame_shapes |= {part.name: part.shape[1:] for part in spaces.observed_parts}
        dtypes = {part.name: get_torch_dtype(part.dtype) for part in spaces.stored_parts}
        obs, next_obs = ({name: allocate_rows(dtypes[name], *frame_shapes[name]) for name in dtypes} for _ in range(2))
        terminated, truncated, skipped = (allocate_rows(torch.bool) for _ in range(3))
        reward = allocate_rows(torch.float32)
        return StepResult(obs, next_obs, reward, terminated, truncated, {}, skipped if self.may_skip else None)

    @override
    def _construct_envs(self, seeds: Sequence[int], fallback_limit: int | None) -> None:
        with self._generators:
            self._generators.seed_env(0, seeds[0])

    @override
    @torch.no_grad()
    def _reset_envs(self, seeds: Sequence[int]) -> None:
        with self._generators:
            self._generators.seed_env(0, seeds[0])
            options = copy.deepcopy(self._reset_options) or None
            obs, info = self.vector_env.reset(seed=seeds[0], options=options)
            mask = self._find_mask(info)
        _copy_parts(self._result.obs, self.reader.read_observation(obs, mask))
        self._is_resetting.zero_()
        self.initial_obs = self._result.obs

    def _find_mask(self, info: Mapping[str, Any] | None) -> Any:
        mask = (info or {}).get(MASK)
        if mask is None and self._get_masks:
            return self._get_masks()
        if mask is not None and self.spaces.expects_no_mask:
            raise UsageError(f"The step of {self.name} gives an action_mask but its reset does not. Return both.")
        return mask

    @override
    @torch.no_grad()
    def step(self, action: Tensors) -> StepResult:
        with self._generators:
            self._generators.activate_env(0)
            action = {name: action[name].to(dtype, copy=True) for name, dtype in self._action_dtypes.items()}
            outputs = self.vector_env.step(self.nest_action(action))  # the env may keep or change the copies
            if not isinstance(outputs, tuple | list) or len(outputs) != 5:
                raise UsageError(f"The step of {self.name} must return (obs, reward, terminated, truncated, info).")
            obs, reward, terminated, truncated, info = outputs
            info = info or {}
            mask = self._find_mask(info)
        reader, result = self.reader, self._result
        obs = reader.read_observation(obs, mask)
        result.reward.copy_(reader.read_numbers(reward, "reward"))
        result.terminated.copy_(reader.read_flags(terminated, "terminated flag"))
        result.truncated.copy_(reader.read_flags(truncated, "truncated flag"))
        is_done = result.terminated | result.truncated
        info_values = self._info_values.read_values(info, is_done)
        self._logged_terms.add_info(info)
        match self.autoreset_mode:
            case AutoresetMode.SAME_STEP:
                self._finish_same_step(obs, info, is_done)
            case AutoresetMode.NEXT_STEP:
                self._finish_next_step(obs, info, is_done)
            case AutoresetMode.DISABLED:
                self._reset_done_envs(obs, is_done)
        return result._replace(info=info_values)

    def _finish_same_step(self, obs: Tensors, info: Mapping[str, Any], is_done: Tensor) -> None:
        """The env's last observations may be stale in the rows of running episodes, and absent if none has ended."""
        result = self._result
        if (final_obs := get_final_observations(info)) is not None:
            self._has_final_observations = True
            _select_rows(result.next_obs, is_done, self._read_final_observations(final_obs, obs, info), obs)
        else:
            _select_rows(result.next_obs, is_done, result.obs, obs)
            if not (self._has_final_observations or self._has_reported_fallback):
                self._has_used_fallback |= result.truncated & ~result.terminated
        _copy_parts(result.obs, obs)

    def _read_final_observations(self, final_obs: Any, obs: Tensors, info: Mapping[str, Any]) -> Tensors:
        if isinstance(final_obs, list | np.ndarray):  # as Gymnasium's own vector envs give them: one per env, or None
            final_obs = self._stack_rows(final_obs)
        final_mask = None
        if self.spaces.mask_in_info:
            final_info = info.get("final_info")
            final_mask = final_info.get(MASK) if isinstance(final_info, Mapping) else None
            final_mask = torch.ones_like(obs[MASK]) if final_mask is None else final_mask
        return self.reader.read_observation(final_obs, final_mask)

    def _stack_rows(self, rows: Any) -> Any:
        def stack_leaves(*leaves: Any) -> Tensor:
            return torch.stack([torch.as_tensor(leaf, device=self.device) for leaf in leaves])

        placeholder_row = next((row for row in rows if row is not None), None)
        if placeholder_row is None:
            placeholder_row = self.vector_env.single_observation_space.sample()
        return map_leaves(stack_leaves, *(placeholder_row if row is None else row for row in rows))

    def _finish_next_step(self, obs: Tensors, info: Mapping[str, Any], is_done: Tensor) -> None:
        if get_final_observations(info) is not None:
            raise UsageError(
                f"{self.name} returns last observations in its info, so it resets in the same step. Declare that: "
                'metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}'
            )
        result = self._result
        assert result.skipped is not None
        result.skipped.copy_(self._is_resetting)
        torch.logical_and(is_done, ~result.skipped, out=self._is_resetting)
        result.reward.masked_fill_(result.skipped, 0)
        result.terminated.masked_fill_(result.skipped, False)
        result.truncated.masked_fill_(result.skipped, True)
        _copy_parts(result.next_obs, obs)
        _copy_parts(result.obs, obs)
        if self.spaces.masks:  # the env ignores the next action, but the policy must be able to select one
            result.obs[MASK].masked_fill_(self._is_resetting[:, None], True)

    def _reset_done_envs(self, obs: Tensors, is_done: Tensor) -> None:
        """Gymnasium requires a `reset_mask` that selects an env, so this mode reads one flag from the device."""
        result = self._result
        _copy_parts(result.next_obs, obs)
        if not is_done.is_meta and not is_done.any():
            _copy_parts(result.obs, obs)
            return
        with self._generators:
            self._generators.activate_env(0)
            options = copy.deepcopy(self._reset_options) | {"reset_mask": is_done.clone()}
            reset_obs, info = self.vector_env.reset(options=options)
            mask = self._find_mask(info)
        self._logged_terms.add_info(info or {})
        _select_rows(result.obs, is_done, self.reader.read_observation(reset_obs, mask), result.next_obs)

    @override
    def pop_logged_terms(self) -> dict[str, tuple[float, int]]:
        may_use_fallback = self.autoreset_mode is AutoresetMode.SAME_STEP and not self._has_final_observations
        if may_use_fallback and not self._has_reported_fallback and self._has_used_fallback.any():
            self._has_reported_fallback = True
            log.warning(describe_missing_final_observations(self.name))
        return self._logged_terms.pop_totals()

    @override
    def randomize_episode_ages(self) -> None:
        with self._generators:
            self._generators.activate_env(0)
            randomize_vector_episode_ages(self.vector_env)

    @override
    def _check_method(self, name: str) -> None:
        check_vector_method(self.vector_env, name)

    @override
    def _call_envs(self, call: MethodCall) -> list[Any]:
        with self._generators:
            self._generators.activate_env(0)
            return call_vector_method(self.vector_env, call)

    @override
    def _get_states(self) -> list[EnvState]:
        return [{"simulator": get_vector_env_state(self.vector_env)}]

    @override
    def _replay_episodes(
        self, states: Sequence[Any], restart_seeds: Sequence[int], calls: Sequence[MethodCall]
    ) -> ReplayResult:
        call_errors: dict[str, str] = {}
        self._reset_envs(restart_seeds)
        for call in calls:
            replay_call(call, self._call_envs, call_errors)
        load_vector_env_state(self.vector_env, states[0]["simulator"])
        self._reset_envs(restart_seeds)
        return ReplayResult([f"a checkpoint cannot hold the simulation of {self.name}"], call_errors)


def _copy_parts(destination: Tensors, source: Tensors) -> None:
    for name, rows in destination.items():
        rows.copy_(source[name])


def _select_rows(destination: Tensors, condition: Tensor, if_true: Tensors, if_false: Tensors) -> None:
    for name, rows in destination.items():
        torch.where(condition.view(-1, *[1] * (rows.ndim - 1)), if_true[name], if_false[name], out=rows)

"""The adapter for a Gymnasium vector env of arrays, in any autoreset mode."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any, override

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

from fulmen.envs.base import DoneEvent, Envs, allocate_step_buffers
from fulmen.envs.call_log import CallLog, MethodCall
from fulmen.envs.config import EnvConfig
from fulmen.envs.generators import EnvGenerators
from fulmen.envs.info_reader import InfoReader
from fulmen.envs.vector_api import (
    call_vector_method,
    check_vector_method,
    describe_missing_final_observations,
    find_mask_function,
    get_autoreset_mode,
    get_final_observations,
    get_vector_env_name,
    has_sub_envs,
    select_env_row,
)
from fulmen.errors import UsageError
from fulmen.spaces import MASK, Arrays, Spaces, nest_values
from fulmen.spaces.arrays import convert_to_array

log = logging.getLogger(__name__)


class VectorEnvs(Envs):
    """If `is_borrowed`, `close` leaves `vector_env` open.

    A step loops over the envs whose episode ended. Only `env.log_info_sum` and `env.life_loss` need a loop over all.
    """

    def __init__(
        self,
        vector_env: VectorEnv[Any, Any, Any],
        config: EnvConfig,
        spaces: Spaces,
        call_log: CallLog,
        is_borrowed: bool = True,
    ) -> None:
        super().__init__(spaces, allocate_step_buffers(spaces, vector_env.num_envs), call_log, is_borrowed)
        self.vector_env, self.name = vector_env, get_vector_env_name(vector_env)
        self.autoreset_mode = get_autoreset_mode(vector_env)
        self.may_skip = self.autoreset_mode is AutoresetMode.NEXT_STEP
        self._reset_options = config.reset_options
        self._info_reader = InfoReader(config, spaces, self.num_envs)
        self._info_keys = [MASK, *config.log_info, *config.log_info_sum, *(["lives"] if config.life_loss else [])]
        self._reads_every_info = bool(config.log_info_sum or config.life_loss)
        self.should_report_fallback = True
        self._is_resetting = np.zeros(self.num_envs, bool)
        """The envs that will use the next step for their autoreset."""
        self._get_masks = find_mask_function(vector_env, config.mask_method) if spaces.mask_in_info else None
        self._generators = EnvGenerators(1)  # the sub-envs share one state

    @override
    def _construct_envs(self, seeds: Sequence[int], fallback_limit: int | None) -> None:
        with self._generators:
            self._generators.seed_env(0, seeds[0])

    @override
    def _reset_envs(self, seeds: Sequence[int]) -> None:
        with self._generators:
            self._generators.seed_env(0, seeds[0])
            options = copy.deepcopy(self._reset_options) or None
            obs, info = self.vector_env.reset(seed=self._get_seed_argument(seeds), options=options)
            info = self._add_masks(info)
        self._is_resetting[:] = False
        self._write_observations(self.step_buffers.obs, obs, info, is_final=self._is_resetting)
        for index in range(self.num_envs):
            self._info_reader.read_reset(index, self._get_env_info(info, index))

    def _get_seed_argument(self, seeds: Sequence[int]) -> Any:
        return list(seeds) if has_sub_envs(self.vector_env) else seeds[0]

    def _add_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        return {MASK: self._get_masks(), **info} if self._get_masks else info

    @override
    def step(self) -> list[DoneEvent]:
        with self._generators:
            self._generators.activate_env(0)
            return self._step_envs()

    def _step_envs(self) -> list[DoneEvent]:
        obs, reward, terminated, truncated, info = self.vector_env.step(self._batch_actions())
        info = self._add_masks(info)
        if self.spaces.expects_no_mask and MASK in info:
            raise UsageError("The env's step gives an action_mask but its reset does not. Return one from both.")
        buffers, is_same_step = self.step_buffers, self.autoreset_mode is AutoresetMode.SAME_STEP
        terminated = self._read_rows(terminated, "terminated flag").astype(bool)
        truncated = self._read_rows(truncated, "truncated flag").astype(bool)
        is_done = terminated | truncated
        buffers.reward[:] = self._read_rows(reward, "reward")
        self._write_observations(buffers.next_obs, obs, info, is_final=is_done & (not is_same_step))
        if self._precision_check and self._precision_check.is_active:
            self._precision_check.add_observation(select_env_row(obs, 0, self.spaces.observation))
        previous_obs = self._copy_fallback_observations(info, is_done, terminated) if is_same_step else {}
        for name, rows in buffers.next_obs.items():
            buffers.obs[name][...] = rows
        for name, rows in previous_obs.items():
            buffers.next_obs[name][is_done] = rows

        events = []
        for index in np.flatnonzero(is_done | self._is_resetting | self._reads_every_info).tolist():
            if self._is_resetting[index]:
                self._info_reader.read_reset(index, self._get_env_info(info, index))
                events.append(DoneEvent(index, terminated=False, truncated=True, skipped=True))
            elif is_done[index]:
                events.append(self._end_episode(index, terminated[index], truncated[index], info))
            elif life_loss := self._info_reader.read_step(index, self._get_env_info(info, index)):
                events.append(life_loss)

        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self._is_resetting = is_done
        elif self.autoreset_mode is AutoresetMode.DISABLED and is_done.any():
            self._reset_done_envs(is_done)
        return events

    def _read_rows(self, values: Any, description: str, row_shape: tuple[int, ...] = ()) -> np.ndarray:
        """Return `values` as [envs, *row_shape]. Rows may have more or fewer axes of length 1."""
        array, shape = convert_to_array(values), (self.num_envs, *row_shape)
        if array.shape == shape:
            return array
        if not (array.ndim or row_shape):
            return np.broadcast_to(array, shape)
        if array.shape[:1] != shape[:1] or array[0].squeeze().shape != tuple(size for size in row_shape if size != 1):
            raise UsageError(
                f"The {description} of {self.name} has the shape {list(array.shape)}, and {list(shape)} is expected: "
                f"one row for each of {self.num_envs} envs."
            )
        return array.reshape(shape)

    def _copy_fallback_observations(self, info: Mapping[str, Any], is_done: Any, terminated: Any) -> Arrays:
        """Return the observations from before this step in the rows `is_done`, if `info` lacks the last ones."""
        if get_final_observations(info) is not None or not is_done.any():
            return {}
        if self.should_report_fallback and (is_done & ~terminated).any():
            self.should_report_fallback = False
            log.warning(describe_missing_final_observations(self.name))
        return {name: rows[is_done] for name, rows in self.step_buffers.obs.items()}

    def _end_episode(self, index: int, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> DoneEvent:
        """In same-step mode, the observation and `info` belong to the next episode, and hold the last step's."""
        is_same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        last_infos = info.get("final_info", info) if is_same_step else info
        last_info = self._get_env_info(last_infos, index)
        all_keys = (key for key in last_infos if not key.startswith("_"))
        event = self._info_reader.read_last_step(index, terminated, truncated, last_info, all_keys)
        if is_same_step:
            if (final_obs := get_final_observations(info)) is not None:
                final_info = last_info if "final_info" in info else {}  # otherwise its mask is the next episode's
                final_row = select_env_row(final_obs, index, self.spaces.observation)
                self.spaces.write_observation(self.step_buffers.next_obs, index, final_row, final_info, final=True)
            self._info_reader.read_reset(index, self._get_env_info(info, index))
        return event

    def _reset_done_envs(self, is_done: np.ndarray) -> None:
        obs, info = self.vector_env.reset(options=copy.deepcopy(self._reset_options) | {"reset_mask": is_done})
        info = self._add_masks(info)
        for index in np.flatnonzero(is_done).tolist():
            env_info = self._get_env_info(info, index)
            self.spaces.write_observation(
                self.step_buffers.obs, index, select_env_row(obs, index, self.spaces.observation), env_info
            )
            self._info_reader.read_reset(index, env_info)

    def _batch_actions(self) -> Any:
        """Return copies, which the env may keep or change."""
        parts, actions = self.spaces.action_parts, self.step_buffers.action
        return nest_values(
            self.spaces.action, {part.path: actions[part.name].astype(part.space.dtype) for part in parts}
        )

    def _write_observations(self, arrays: Arrays, obs: Any, info: Mapping[str, Any], is_final: np.ndarray) -> None:
        spaces = self.spaces
        if isinstance(spaces.observation, Box):
            arrays["obs"][...] = self._read_rows(obs, "observation", spaces.observed_parts[0].shape)
        else:
            for part in spaces.observed_parts:
                try:
                    rows = part.extract_batch(obs)
                except UsageError as error:
                    raise UsageError(f"{self.name}: {error}") from None
                arrays[part.name][...] = self._read_rows(rows, f"observation {part.name!r}", part.shape)
        for index in self._write_flat_masks(arrays, obs, info):
            env_obs, env_info = select_env_row(obs, index, self.spaces.observation), self._get_env_info(info, index)
            spaces.write_observation(arrays, index, env_obs, env_info, is_final[index])

    def _write_flat_masks(self, arrays: Arrays, obs: Any, info: Mapping[str, Any]) -> Sequence[int]:
        """Copy masks that are one array [envs, choices], and return the envs whose masks need `MaskReader`."""
        reader = self.spaces.masks
        if reader is None:
            return ()
        masks = obs.get(MASK) if self.spaces.mask_in_obs else info.get(MASK)
        if getattr(masks, "shape", None) != arrays[MASK].shape:
            return range(self.num_envs)
        arrays[MASK][...] = convert_to_array(masks) != 0
        return np.flatnonzero(~np.logical_or.reduceat(arrays[MASK], reader.offsets, axis=1).all(axis=1)).tolist()

    def _get_env_info(self, info: Mapping[str, Any], index: int) -> dict[str, Any]:
        return extract_env_info(info, index, [key for key in self._info_keys if key in info])

    @override
    def _check_method(self, name: str) -> None:
        check_vector_method(self.vector_env, name)

    @override
    def _call_envs(self, call: MethodCall) -> list[Any]:
        with self._generators:
            self._generators.activate_env(0)
            return call_vector_method(self.vector_env, call)

    @override
    def close(self) -> None:
        if not self.is_borrowed:
            self.vector_env.close()


def extract_env_info(info: Mapping[str, Any], index: int, keys: Sequence[str] | None = None) -> dict[str, Any]:
    """Return one sub-env's info. A vector env keeps an array per key and, under `_key`, which sub-envs have it."""
    env_info = {}
    for key in [key for key in info if not key.startswith("_")] if keys is None else keys:
        if f"_{key}" not in info or info[f"_{key}"][index]:
            value = info[key]
            if isinstance(value, Mapping):
                env_info[key] = extract_env_info(value, index)
            else:  # a single number applies to all envs
                env_info[key] = value if np.isscalar(value) or getattr(value, "ndim", None) == 0 else value[index]
    return env_info

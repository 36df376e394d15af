"""Acting for host envs with a policy that is on a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fulmen.nn.policy import Policy
from fulmen.spaces import Arrays


class DeviceActing:
    """A call reads `obs` and `state`, and writes `state`, `action` and `env_action`.

    The arrays pass through pinned memory. So the copies to and from the device are asynchronous, a CUDA graph from
    `compile` includes them, and a step waits for the device once.
    """

    def __init__(
        self,
        policy: Policy,
        obs: Arrays,
        state: np.ndarray,
        action: np.ndarray,
        env_action: Arrays,
        deterministic: bool,
        compile: Callable[[Callable[[], None]], Callable[[], None]],
    ) -> None:
        self.policy, self.deterministic, self.device = policy, deterministic, policy.device
        self._obs = {name: _allocate_pinned(rows) for name, rows in obs.items()}
        self._env_action = {name: _allocate_pinned(rows) for name, rows in env_action.items()}
        self._state, self._action = _allocate_pinned(state), _allocate_pinned(action)
        state_pairs = [(state, self._state.numpy())] if policy.state_size else []
        self._input_pairs = state_pairs + [(rows, self._obs[name].numpy()) for name, rows in obs.items()]
        self._output_pairs = [*state_pairs, (action, self._action.numpy())]
        self._output_pairs += [(rows, self._env_action[name].numpy()) for name, rows in env_action.items()]
        self._launch_kernels = compile(self._write_actions)

    def __call__(self) -> None:
        for rows, pinned_rows in self._input_pairs:
            pinned_rows[...] = rows
        self._launch_kernels()
        torch.cuda.synchronize(self.device)
        for rows, pinned_rows in self._output_pairs:
            rows[...] = pinned_rows

    def _write_actions(self) -> None:
        obs = {name: rows.to(self.device, non_blocking=True) for name, rows in self._obs.items()}
        state = self._state.to(self.device, non_blocking=True)
        action, env_action, next_state = self.policy(obs, state, self.deterministic)
        _copy_to_host(action, self._action)
        for name, rows in env_action.items():
            _copy_to_host(rows, self._env_action[name])
        if self.policy.state_size:
            _copy_to_host(next_state, self._state)


def _allocate_pinned(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array.copy())
    return tensor.pin_memory() if array.size else tensor


def _copy_to_host(source: Tensor, destination: Tensor) -> None:
    """Convert on the device. A non-blocking copy may convert on the host instead, which a graph would not repeat."""
    destination.copy_(source.to(destination.dtype).contiguous(), non_blocking=True)

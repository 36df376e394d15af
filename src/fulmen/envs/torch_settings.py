"""Isolating the envs' global torch settings from the learner's."""

import contextlib

import torch


class EnvTorchSettings:
    """Between `apply_env_settings` and `restore_learner_settings`, the learner's inference mode and autocast are off.

    Otherwise an env's autograd and its in-place operations on tensors would raise.
    A grad mode or default dtype that an env sets there applies to its later calls, and never to the learner.
    """

    def __init__(self) -> None:
        self._normal_mode = torch.inference_mode(False)  # which also enables gradients
        self._autocast_modes: contextlib.ExitStack | None = None
        self._is_grad_enabled = True
        self._dtype: torch.dtype | None = None

    def apply_env_settings(self) -> None:
        self._normal_mode.__enter__()
        self._learner_dtype, self._learner_thread_count = torch.get_default_dtype(), torch.get_num_threads()
        if not self._is_grad_enabled:
            torch.set_grad_enabled(False)
        if self._dtype:
            torch.set_default_dtype(self._dtype)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self._autocast_modes = contextlib.ExitStack()
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                self._autocast_modes.enter_context(torch.autocast(device_type, enabled=False))

    def restore_learner_settings(self) -> None:
        if self._autocast_modes:
            self._autocast_modes.close()
            self._autocast_modes = None
        self._is_grad_enabled, self._dtype = torch.is_grad_enabled(), None
        if (dtype := torch.get_default_dtype()) is not self._learner_dtype:
            self._dtype = dtype
            torch.set_default_dtype(self._learner_dtype)
        if torch.get_num_threads() != self._learner_thread_count:
            torch.set_num_threads(self._learner_thread_count)
        self._normal_mode.__exit__(None, None, None)

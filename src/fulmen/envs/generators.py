"""A separate state of the global generators of `random`, NumPy and PyTorch for each env and for the learner."""

import random
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch

from fulmen.envs.generator_memory import find_state_views
from fulmen.envs.torch_settings import EnvTorchSettings

type GeneratorState = Any
"""The global generators' state, in a form that is valid in this process only."""


class EnvGenerators:
    """Env code runs inside `with generators:`, after `activate_env` or `seed_env` has selected its env.

    The block also applies `EnvTorchSettings`.
    """

    def __init__(self, num_envs: int) -> None:
        self._get_state, self._set_state = _make_accessors()
        self._states: list[GeneratorState] = [None] * (num_envs + 1)
        self._learner_index = self._active_index = num_envs
        self._torch_settings = EnvTorchSettings()

    def __enter__(self) -> Self:
        self._torch_settings.apply_env_settings()
        return self

    def __exit__(self, *_: object) -> None:
        self.activate_env(self._learner_index)
        self._torch_settings.restore_learner_settings()

    def activate_env(self, env_index: int) -> None:
        if env_index != self._active_index:
            self._states[self._active_index] = self._get_state()
            self._active_index = env_index
            self._set_state(self._states[env_index])

    def seed_env(self, env_index: int, seed: int, exported: Mapping[str, np.ndarray] | None = None) -> None:
        """Activate the env in the state for `seed`, or in the state that `export_state` returned for that seed."""
        self._states[self._active_index] = self._get_state()
        self._active_index = env_index
        _seed_generators(seed)
        _set_arrays(exported or {})

    def get_state(self) -> GeneratorState:
        """Return the active state."""
        return self._get_state()

    def export_state(self, state: GeneratorState, seed: int) -> dict[str, np.ndarray]:
        """Return `state` as arrays for a checkpoint, without the generators that are still as `seed` sets them."""
        active_state = self._get_state()
        try:
            _seed_generators(seed)
            seeded_arrays = _get_arrays()
            self._set_state(state)
            arrays = _get_arrays()
        finally:
            self._set_state(active_state)
        return {name: array for name, array in arrays.items() if array.tobytes() != seeded_arrays[name].tobytes()}


def _get_cuda_generator() -> torch.Generator | None:
    return torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None


def _get_torch_generators() -> dict[str, torch.Generator]:
    return {"torch": torch.default_generator} | ({"cuda": cuda} if (cuda := _get_cuda_generator()) else {})


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    for generator in _get_torch_generators().values():
        generator.manual_seed(seed)  # torch.manual_seed would also queue a call for each device that is not in use


def _get_arrays() -> dict[str, np.ndarray]:
    _, python_words, python_gauss = random.getstate()
    numpy_state: Any = np.random.get_state()
    arrays = {
        "python": np.array([*python_words, python_gauss], np.float64),  # None becomes NaN
        "numpy": np.append(numpy_state[1], numpy_state[2:]).astype(np.float64),
    }
    return arrays | {name: generator.get_state().numpy() for name, generator in _get_torch_generators().items()}


def _set_arrays(arrays: Mapping[str, np.ndarray]) -> None:
    if "python" in arrays:
        *words, gauss = arrays["python"].tolist()
        random.setstate((random.Random.VERSION, tuple(map(int, words)), None if np.isnan(gauss) else gauss))
    if "numpy" in arrays:
        *key, position, has_gauss, gauss = arrays["numpy"].tolist()
        np.random.set_state(("MT19937", np.array(key, np.uint32), int(position), int(has_gauss), gauss))
    for name, generator in _get_torch_generators().items():
        if name in arrays:
            generator.set_state(torch.from_numpy(arrays[name]))


def _get_state_with_public_api() -> GeneratorState:
    torch_states = [(generator, generator.get_state()) for generator in _get_torch_generators().values()]
    return random.getstate(), np.random.get_state(legacy=False), torch_states


def _set_state_with_public_api(state: GeneratorState) -> None:
    python_state, numpy_state, torch_states = state
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    for generator, torch_state in torch_states:
        generator.set_state(torch_state)


def _make_accessors() -> tuple[Callable[[], GeneratorState], Callable[[GeneratorState], None]]:
    """Return the fastest functions that get and set the state."""
    views = find_state_views()
    if views is None:
        return _get_state_with_public_api, _set_state_with_public_api
    python_view, numpy_view, cache_view, torch_view = views
    python_generator, cuda = vars(random)["_inst"], _get_cuda_generator()

    def get_state() -> GeneratorState:
        return (
            python_view.tobytes(),
            python_generator.gauss_next,
            numpy_view.tobytes(),
            cache_view.tobytes(),
            torch_view.tobytes(),
            cuda and cuda.get_state(),
        )

    def set_state(state: GeneratorState) -> None:
        python_view[:], python_generator.gauss_next, numpy_view[:], cache_view[:], torch_view[:], cuda_state = state
        if cuda:
            cuda.set_state(cuda_state)

    return get_state, set_state

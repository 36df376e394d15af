"""An env that the user has constructed, as a source of envs."""

import dataclasses
import inspect
import io
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple, override

import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from fulmen.envs.wrappers import KeepOpen, iterate_layers
from fulmen.errors import UsageError

_SCALAR_TYPES = (bool, int, float, str, np.generic)


class EnvTemplate(NamedTuple):
    """A pickled env. Its classes and functions stay outside `data`, so that they need no importable name."""

    data: bytes
    references: list[Any]

    def make_copy(self) -> gym.Env[Any, Any]:
        unpickler = pickle.Unpickler(io.BytesIO(self.data))
        unpickler.persistent_load = self.references.__getitem__  # type: ignore[method-assign]
        env: gym.Env[Any, Any] = unpickler.load()
        return env


@dataclasses.dataclass(frozen=True, eq=False)
class EnvObject:
    """A factory that returns copies of `original`, or, if `is_borrowed`, `original` in a `KeepOpen` wrapper."""

    original: gym.Env[Any, Any]
    is_borrowed: bool = True
    template: EnvTemplate | None = None
    copy_error: str = ""
    """Why there is no `template`."""

    @property
    def spec(self) -> gym.envs.registration.EnvSpec | None:
        return self.original.spec

    def __call__(self) -> gym.Env[Any, Any]:
        return KeepOpen(self.original) if self.is_borrowed or not self.template else self.template.make_copy()

    def check_env_copyable(self, purpose: str) -> None:
        if not self.template:
            raise UsageError(f"{self.copy_error}, which {purpose} needs. Pass an id or a function that makes the env.")

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the template, since pickle would lose the changes made to a MuJoCo env."""
        self.check_env_copyable("running it in another process")
        return _unpickle_env_object, (self.template,)


def capture_env(env: gym.Env[Any, Any]) -> EnvObject:
    """Pickle `env` as a template, or borrow it if that fails. Later changes of `env` do not affect the copies."""
    try:
        return EnvObject(env, is_borrowed=False, template=_make_template(env))
    except Exception as error:
        return EnvObject(env, copy_error=f"The env {env.unwrapped} cannot be copied ({error})")


def _unpickle_env_object(template: EnvTemplate) -> EnvObject:
    return EnvObject(template.make_copy(), is_borrowed=False, template=template)


def is_borrowed_object(source: object) -> bool:
    return isinstance(source, EnvObject) and source.is_borrowed


def _make_template(env: gym.Env[Any, Any]) -> EnvTemplate:
    try:
        return _pickle_env(env, _reduce_to_attributes)
    except (TypeError, pickle.PicklingError):
        if not isinstance(env.unwrapped, EzPickle):
            raise
        return _pickle_env(env, _reduce_to_constructor)  # Box2D's and ALE's native objects cannot be pickled


def _pickle_env(env: gym.Env[Any, Any], reduce_ezpickle: Callable[[Any], Any]) -> EnvTemplate:
    file = io.BytesIO()
    pickler = _EnvPickler(file, env, reduce_ezpickle)
    pickler.dump(env)
    return EnvTemplate(file.getvalue(), pickler.references)


class _EnvPickler(pickle.Pickler):
    """`copy.deepcopy` would silently give another env in three cases, which this copies correctly or refuses.

    `EzPickle` drops every change made after the constructor, a view is separated from the array that it shares memory
    with, and a closure keeps referring to the original env.
    """

    def __init__(self, file: io.BytesIO, env: gym.Env[Any, Any], reduce_ezpickle: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=4)  # protocol 5 would restore arrays as views of a buffer
        self.references: list[Any] = []
        self._layer_ids = {id(layer) for layer in iterate_layers(env)}
        self._reduce_ezpickle = reduce_ezpickle

    @override
    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, type | types.FunctionType | types.ModuleType):
            return None
        if isinstance(value, types.FunctionType):
            variables = inspect.getclosurevars(value)
            for variable in (*variables.nonlocals.values(), *variables.globals.values(), *(value.__defaults__ or ())):
                if id(getattr(variable, "__self__", variable)) in self._layer_ids:
                    raise ValueError(f"its function {value.__qualname__} refers to the original env")
        self.references.append(value)
        return len(self.references) - 1

    @override
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            return self._reduce_ezpickle(value)
        if type(value) is np.ndarray and value.base is not None:
            return _reduce_view(value)
        return NotImplemented


def _reduce_view(view: np.ndarray) -> Any:
    base = view.base
    if isinstance(base, np.ndarray) and base.flags.c_contiguous and not base.dtype.hasobject:
        return np.ndarray, (view.shape, view.dtype, base, view.ctypes.data - base.ctypes.data, view.strides)
    if type(base).__module__.startswith("mujoco") or type(base).__name__ == "PyCapsule":
        raise pickle.PicklingError("it holds a view of a simulator's memory")
    return NotImplemented


def _reduce_to_attributes(value: Any) -> Any:
    return object.__new__, (type(value),), vars(value), None, None, _set_attributes


def _reduce_to_constructor(value: Any) -> Any:
    scalars = {name: item for name, item in vars(value).items() if isinstance(item, _SCALAR_TYPES)}
    arguments = (type(value), value._ezpickle_args, value._ezpickle_kwargs)
    return _construct_object, arguments, scalars | {"spec": getattr(value, "spec", None)}, None, None, _set_attributes


def _construct_object(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return cls(*args, **kwargs)


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)

"""Resolving a user's env id to a registered Gymnasium id."""

import dataclasses
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from fulmen.envs import classic  # noqa: F401 (it registers the ids under fulmen/)
from fulmen.envs.gymnax_envs import GymnaxEnv, list_gymnax_envs
from fulmen.envs.mjlab_tasks import list_mjlab_tasks, make_mjlab_env
from fulmen.envs.tensor_env import is_tensor_env_class
from fulmen.envs.worker import ForkSafety
from fulmen.errors import UsageError, format_name_suggestion, import_extra
from fulmen.import_paths import import_object

# Packages that register their ids when they are imported, and how those ids begin.
_ID_PATTERN_BY_PACKAGE = {
    "highway_env": r"(highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|lane-keeping|exit)(-|$)",
    "minigrid": r"(MiniGrid|BabyAI)-",
    "miniworld": r"MiniWorld-",
    "gymnasium_robotics": r"Fetch[A-Z]|Hand(Reach|Manipulate)|AdroitHand|(Ant|Point)Maze|FrankaKitchen",
    "panda_gym": r"Panda(Reach|Push|Slide|PickAndPlace|Stack|Flip)",
    "pybullet_envs_gymnasium": r".*BulletEnv",
    "shimmy": r"(dm_control|bsuite)/",
}
_SIMULATORS: dict[str, tuple[Callable[[], list[str]], Callable[..., Any]]] = {
    "mjlab": (list_mjlab_tasks, make_mjlab_env),
    "gymnax": (list_gymnax_envs, GymnaxEnv),
}


def resolve_id(given_id: str) -> str:
    """Return the registered id, in which `cartpole` is `CartPole-v1`. A `module:` prefix is imported and kept.

    A `TensorEnv` class needs no registration: `module:Class` is its id.
    """
    module, _, name = given_id.strip().rpartition(":")
    if module:
        module = module.removesuffix(".py")
        with ForkSafety.monitor_env_code():
            members = vars(import_object(f"{module}:"))
        class_names = [
            key for key, value in members.items() if key.lower() == name.lower() and is_tensor_env_class(value)
        ]
        if class_names:
            return f"{module}:{name if name in class_names else class_names[0]}"
    elif name.lower().startswith("ale/"):
        import_extra("ale_py", extra="atari")
    if name not in gym.registry:
        _register_simulator_ids(name.partition("/")[0].lower())
    registered_id = _find_registered_id(name)
    # A game's plain name means its current id, and not the legacy one that has that name: ALE/Pong-v5 for Pong-v4.
    is_legacy_game = (
        registered_id is not None
        and _is_ale_spec(gym.registry[registered_id])
        and registered_id.lower() != name.lower()
    )
    if (registered_id is None or is_legacy_game) and not module and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
        registered_id = _find_registered_id(f"ALE/{name}") or _find_registered_id(name)
    if registered_id is None:
        raise UsageError(f"No env is called {name}. {_format_id_advice(name, module)}")
    return f"{module}:{registered_id}" if module else registered_id


def _register_simulator_ids(namespace: str) -> None:
    """Give each task of mjlab or gymnax a Gymnasium id in that namespace, with only a `vector_entry_point`."""
    if namespace not in _SIMULATORS:
        return
    list_names, make_vector_env = _SIMULATORS[namespace]
    with ForkSafety.monitor_env_code():
        names = list_names()
    for name in names:
        if (env_id := f"{namespace}/{name}") not in gym.registry:
            gym.register(env_id, vector_entry_point=functools.partial(make_vector_env, name))


def _format_id_advice(name: str, module: str) -> str:
    if (namespace := name.partition("/")[0].lower()) in _SIMULATORS:
        return format_name_suggestion(name, [env_id for env_id in gym.registry if env_id.startswith(f"{namespace}/")])
    if name.lower().startswith("mjlab-"):
        return f"For mjlab's task, use env=mjlab/{name}"
    package = next(
        (package for package, pattern in _ID_PATTERN_BY_PACKAGE.items() if re.match(pattern, name, re.IGNORECASE)), None
    )
    if package and not module:
        install = "" if importlib.util.find_spec(package) else f", after: pip install {package.replace('_', '-')}"
        return f"The package {package} registers it. Use env={package}:{name}{install}"
    module_advice = "" if module else f"Name the package or file that registers it: env=MODULE:{name}"
    members = vars(import_object(f"{module}:")) if module else {}
    class_names = [key for key, value in members.items() if is_tensor_env_class(value)]
    return f"{format_name_suggestion(name, [*gym.registry, *class_names])} {module_advice}".strip()


def _is_ale_spec(spec: gym.envs.registration.EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py.")


def is_stock_env(source: object) -> bool:
    """Return whether `source` is an id under which only Gymnasium's own code runs."""
    spec = get_spec(source) if isinstance(source, str) else None
    return spec is not None and str(spec.entry_point).startswith("gymnasium.envs.") and not spec.additional_wrappers


def get_spec(env_id: str) -> gym.envs.registration.EnvSpec:
    module, _, name = resolve_id(env_id).rpartition(":")
    if module and is_tensor_env_class(env_class := getattr(import_object(f"{module}:"), name, None)):
        return gym.envs.registration.EnvSpec(name, env_class.make_gymnasium_env)
    return gym.registry[name]


def get_creator(source: Any) -> Any:
    """Return the class or function behind an id or a factory, or None if it has not been imported yet."""
    creator = get_spec(source).entry_point if isinstance(source, str) else getattr(source, "func", source)
    if not isinstance(creator, str):
        return creator
    module, _, name = creator.partition(":")
    return getattr(sys.modules.get(module), name, None)


def get_portable_spec(source: object) -> gym.envs.registration.EnvSpec | None:
    """Return the registration that another process needs for an id with no module, which a script may have made."""
    if not isinstance(source, str) or ":" in source:
        return None
    spec = get_spec(source)
    if not (isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:")):
        return spec
    creator: Any = gym.envs.registration.load_env_creator(spec.entry_point)
    return dataclasses.replace(spec, entry_point=creator)


def get_env_family(source: object) -> str | None:
    """Return `mjlab`, `gymnax`, `atari`, `mujoco` or `box2d` for an id of that family. All but `mjlab` are extras."""
    if isinstance(source, str) and (namespace := get_spec(source).namespace) in _SIMULATORS:
        return namespace
    entry_point = str(get_spec(source).entry_point) if isinstance(source, str) else ""
    prefixes = {"ale_py.": "atari", "gymnasium.envs.mujoco.": "mujoco", "gymnasium.envs.box2d.": "box2d"}
    return next((family for prefix, family in prefixes.items() if entry_point.startswith(prefix)), None)


def _find_registered_id(name: str) -> str | None:
    if name in gym.registry:
        return name
    specs = sorted(gym.registry.values(), key=lambda spec: spec.version or 0, reverse=True)
    for spec in specs:
        unversioned = spec.id.removesuffix(f"-v{spec.version}")
        if name.lower() in (spec.id.lower(), unversioned.lower()):
            return spec.id
    return None

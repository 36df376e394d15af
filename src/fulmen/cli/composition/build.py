"""From a complete config to objects. Each constructor is called once, with plain arguments.

`build_experience` and `build_algorithm` also update the config with the validated values and the resolved defaults.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pytorch_lightning import Callback

from fulmen.algorithms.base import Algorithm
from fulmen.config.constructors import resolve_algorithm_settings, resolve_settings
from fulmen.config.factories import build_env_settings, build_env_source, make_factory
from fulmen.config.keys import ALGORITHM_KEYS, EXPERIENCE_KEYS
from fulmen.config.tree import Config
from fulmen.data.evaluation import Evaluation
from fulmen.data.experience import Experience
from fulmen.env_references import strip_templates
from fulmen.envs.simulator import SimulatorPlacement
from fulmen.errors import FulmenError, UsageError, format_error
from fulmen.import_paths import describe_callable, import_object, make_partial
from fulmen.nn.model import Model
from fulmen.optim.optimizer import get_optimizer_class
from fulmen.settings import SettingError


@contextlib.contextmanager
def qualify_setting_errors(section: str) -> Iterator[None]:
    """Prefix the argument's name in a `SettingError` with its config section."""
    try:
        yield
    except SettingError as error:
        is_top_level = str(error).partition("=")[0] in (*ALGORITHM_KEYS, *EXPERIENCE_KEYS)
        raise UsageError(str(error) if is_top_level else f"{section}.{error}") from None
    except SystemExit as error:
        raise FulmenError(format_error(error)) from None


def build_experience(config: Config, placement: SimulatorPlacement | None = None) -> Experience:
    with qualify_setting_errors("buffer"):
        buffer = make_partial(config["buffer"])()
    with qualify_setting_errors("eval"):
        evaluation = _build_evaluation(config["eval"])
    with qualify_setting_errors("collector"):
        collector = make_partial(config["collector"])() if config["collector"] else None
    with qualify_setting_errors("env"):
        settings = build_env_settings(config["env"]) | {key: config[key] for key in EXPERIENCE_KEYS}
        experience = Experience(
            settings.pop("id"), buffer, evaluation=evaluation, collector=collector, placement=placement, **settings
        )
    config["buffer"] = resolve_settings(config["buffer"], buffer)
    config["eval"] = resolve_settings(config["eval"], evaluation)
    config["env"] = resolve_settings(config["env"], experience.env_config)
    config["total_steps"] = experience.total_steps
    return experience


def _build_evaluation(section: Config) -> Evaluation:
    settings = {key: value for key, value in strip_templates(section).items() if key != "video"}
    return Evaluation(**settings | {"env": build_env_source(section["env"], "eval.env")})


def build_algorithm(config: Config, experience: Experience) -> Algorithm:
    if experience.simulator and all(config["model"][key] in ([], ["auto"]) for key in ("actor_keys", "critic_keys")):
        config["model"] |= experience.simulator.get_model_keys()
    with qualify_setting_errors("model"):
        model = Model(**config["model"] | {"encoder": _build_encoder_factory(config["model"]["encoder"])})
    settings = config["algo"] | {key: config[key] for key in ALGORITHM_KEYS}
    if settings.get("optimizer") is not None:
        settings["optimizer"] = _build_optimizer_factory(settings["optimizer"])
    with qualify_setting_errors("algo"):
        algorithm = make_partial(settings)(experience.spaces, model)
    config.update(resolve_algorithm_settings(config, algorithm, model, algorithm.policy.model))
    return algorithm


def build_callbacks(config: Config) -> list[Callback]:
    callbacks = [make_factory(node, f"callbacks.{name}")() for name, node in config["callbacks"].items() if node]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks: {type(callback).__name__} is not a pytorch_lightning.Callback.")
    return callbacks


def _build_encoder_factory(node: str | Config | None) -> Callable[..., Any] | None:
    if not node:
        return None
    make_factory(node, "model.encoder")  # this checks the names of the arguments
    return make_partial({"_target_": node} if isinstance(node, str) else node)


def _build_optimizer_factory(node: object) -> Callable[..., Any]:
    if isinstance(node, dict):
        return make_partial(node | {"_target_": _get_optimizer_path(node["_target_"])})
    return import_object(_get_optimizer_path(str(node)))


def _get_optimizer_path(name: str) -> str:
    if "." in name and not name.startswith("torch.optim."):
        return name
    return str(describe_callable(get_optimizer_class(name))["_target_"])

"""The config of a run that was assembled in Python, derived from its objects."""

from pytorch_lightning import Callback, Trainer

from fulmen.algorithms.base import Algorithm, get_algorithm
from fulmen.algorithms.signature import get_constructor_arguments
from fulmen.callbacks.stop import Stop
from fulmen.config.constructors import (
    get_default_settings,
    resolve_algorithm_settings,
    resolve_settings,
)
from fulmen.config.describing import describe_data, describe_function
from fulmen.config.env_description import describe_env, describe_wrapper
from fulmen.config.keys import ALGORITHM_KEYS, RUN_KEYS
from fulmen.config.placeholders import create_placeholder
from fulmen.config.tree import Config
from fulmen.data.experience import Experience, get_experience
from fulmen.env_references import mark_secrets
from fulmen.envs.config import EnvConfig
from fulmen.import_paths import is_fulmen_class
from fulmen.nn.model import Model
from fulmen.settings import ArgumentRecorder


def derive_config(trainer: Trainer, checkpoints: Callback | None) -> Config:
    """Return the config with which the command line would build the run that `trainer` is fitting.

    It leaves out the user's own callbacks and loggers, whose arguments are unknown.
    """
    experience = get_experience(trainer)
    algorithm_config = _describe_algorithm(get_algorithm(trainer))
    stop = next((callback for callback in trainer.callbacks if isinstance(callback, Stop)), Stop())  # type: ignore[attr-defined]
    config = {
        **{key: algorithm_config[key] for key in ALGORITHM_KEYS},
        "total_steps": experience.total_steps,
        "log_every_steps": experience.log_every_steps,
        **dict.fromkeys(RUN_KEYS),
        "preset": "none",
        "algo": algorithm_config["algo"],
        "buffer": _describe_instance(experience.buffer),
        "collector": _describe_instance(experience.collector) if experience.collector else {},
        "logger": {},
        "env": _describe_env_config(experience.env_config),
        "model": algorithm_config["model"],
        "eval": describe_evaluation(experience),
        "checkpoint": _read_settings(checkpoints) if checkpoints else {},
        "stop": _read_settings(stop),
        "trainer": _describe_trainer(trainer),
        "callbacks": {},
    }
    return mark_secrets(config)


def _describe_algorithm(algorithm: Algorithm) -> Config:
    """Return the sections `algo` and `model`, and the `ALGORITHM_KEYS`."""
    arguments = dict(algorithm.constructor_arguments)
    arguments.pop("spaces", None)
    model = arguments.pop("model", None) or Model()
    settings = get_default_settings(type(algorithm))
    for name, value in arguments.items():
        settings[name] = describe_function(value) if name == "optimizer" and callable(value) else describe_data(value)
    defaults = get_default_settings(Algorithm)
    config = {key: settings.pop(key, defaults[key]) for key in ALGORITHM_KEYS}
    config["algo"] = {"_target_": _get_class_path(type(algorithm))} | settings
    config["model"] = _read_settings(model) | {"encoder": model.encoder and describe_function(model.encoder)}
    return config | resolve_algorithm_settings(config, algorithm, model, algorithm.policy.model)


def _describe_env_config(env_config: EnvConfig) -> Config:
    settings, node = _read_settings(env_config), describe_env(env_config.id)
    wrappers = [*node.wrappers, *map(describe_wrapper, env_config.wrappers)]
    return settings | {"id": node.id, "kwargs": node.kwargs | settings["kwargs"], "wrappers": wrappers}


def describe_evaluation(experience: Experience) -> Config:
    evaluation, training = experience.evaluation, experience.env_config
    settings: Config = mark_secrets(_read_settings(evaluation)) | {"video": False}
    if evaluation.env is None:
        return settings
    node, training_node = describe_env(evaluation.env), describe_env(training.id)
    # In a config, `eval.env` gets the kwargs and wrappers of `env`, which may here belong to the training object.
    if node.wrappers != training_node.wrappers or training_node.kwargs.keys() - node.kwargs.keys():
        return settings | {"env": create_placeholder("an env whose wrappers or kwargs differ from the training env's")}
    return settings | {"env": node.id, "env_kwargs": mark_secrets(node.kwargs) | settings["env_kwargs"]}


def _describe_trainer(trainer: Trainer) -> Config:
    settings: Config = {"accelerator": "auto", "devices": trainer.num_devices}
    if trainer.strategy.root_device.type == "cpu":
        settings["accelerator"] = "cpu"
    if trainer.num_nodes > 1:
        settings["num_nodes"] = trainer.num_nodes
    if trainer.precision != "32-true":
        settings["precision"] = trainer.precision
    return settings


def _describe_instance(instance: object) -> Config:
    if isinstance(instance, ArgumentRecorder):
        arguments = {name: describe_data(value) for name, value in get_constructor_arguments(instance).items()}
        settings = resolve_settings(get_default_settings(type(instance)) | arguments, instance)
    else:
        settings = _read_settings(instance)
    return {"_target_": _get_class_path(type(instance))} | settings


def _read_settings(instance: object) -> Config:
    """Read each parameter of the constructor from the attribute of the same name."""
    missing = create_placeholder(f"an argument that {type(instance).__name__} does not keep as an attribute")
    return {name: describe_data(getattr(instance, name, missing)) for name in get_default_settings(type(instance))}


def _get_class_path(cls: type) -> str:
    if is_fulmen_class(cls):
        return f"fulmen.{cls.__name__}"
    node = describe_function(cls)
    return node if isinstance(node, str) else node["_target_"]

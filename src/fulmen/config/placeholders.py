"""Placeholders for objects without an import path, such as lambdas, in the config of a run from Python."""

import re
import sys

from fulmen.config.tree import Config, iterate_leaves
from fulmen.errors import UsageError

_PLACEHOLDER = re.compile(r"<unnamed (.*)>")
_ENV_ID_KEYS = ("env.id", "eval.env")


def create_placeholder(description: str) -> str:
    return f"<unnamed {description}>"


def check_config_importable(config: Config) -> None:
    """Raise a `UsageError` if `config` has a placeholder, or names something in another process's `__main__`."""
    for key, value in iterate_leaves(config):
        if not isinstance(value, str):
            continue
        key = key.removesuffix("._target_")
        if match := _PLACEHOLDER.fullmatch(value):
            problem = f"({match[1]}) cannot be named in a config"
        elif _is_name_missing_from_main(value):
            problem = f"({value}) is defined in the script or notebook that trained it, and cannot be imported here"
        else:
            continue
        env_advice = "Name an env with `fulmen eval --env ID`, or use" if key in _ENV_ID_KEYS else "Use"
        raise UsageError(
            f"This run was made from Python, and its {key} {problem}.\n{env_advice} the run from Python, with "
            "`fulmen.evaluate_policy(policy, env)` or `Trainer.fit(ckpt_path=...)`.\nA config can name plain data, "
            "registered env ids, and the top-level functions and classes of a module."
        )


def _is_name_missing_from_main(name: str) -> bool:
    if name.startswith("__main__:"):
        import gymnasium

        return name.removeprefix("__main__:") not in gymnasium.registry
    return name.startswith("__main__.") and not hasattr(sys.modules["__main__"], name.split(".")[1])

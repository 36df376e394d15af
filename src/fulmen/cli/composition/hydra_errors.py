"""Errors from Hydra and its plugins, reworded to name the cause and the fix."""

import re

from hydra.errors import MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from fulmen.cli.composition import schema
from fulmen.cli.composition.overrides import GROUPS
from fulmen.errors import FulmenError, UsageError, format_install_hint, format_name_suggestion

_DEFAULT_TARGETS = {
    "algo": {"_target_": "fulmen.PPO"},
    "buffer": {"_target_": "fulmen.GAEBuffer"},
    "collector": {},
    "logger": {},
}


class JobFailedError(FulmenError):
    """Hydra runs a sweep's other jobs, and raises the first of these at the end."""


def explain_plugin_error(error: Exception) -> FulmenError | None:
    """Return the error to show in place of a known one from a sweeper or a launcher."""
    message = str(error)
    if "No trials are completed" in message or "Record does not exist" in message:
        return JobFailedError("Every trial of the search failed, as shown above.")
    if 'Could not detect "srun"' in message:
        return UsageError("hydra/launcher=submitit_slurm needs SLURM's srun and sbatch on PATH. Try submitit_local.")
    if type(error).__module__.startswith(("submitit.", "joblib.")):
        return JobFailedError(f"The launcher reports: {message.strip()}")
    return None


def explain_hydra_error(error: Exception) -> UsageError:
    """Return the error to show in place of one from Hydra, without the advice that does not apply to Fulmen."""
    message = str(error)
    if re.search("hydra/(sweeper/optuna|launcher/(joblib|submitit))", message):
        return UsageError(f"This needs the sweeps extra. {format_install_hint('sweeps')}")
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return UsageError(f"There is no {group} called {option}. {format_name_suggestion(option, error.options)}")
    if match := re.match(r"In '(.+)': Invalid Defaults List override '(/?)(\w+): (.+)'", message):
        file, slash, group, option = match.groups()
        if group not in (groups := (*GROUPS, "env")):
            return UsageError(
                f"In {file}.yaml: there is no config group {group}. {format_name_suggestion(group, groups)}"
            )
        if not slash:
            return UsageError(f"In {file}.yaml: a config group starts with a slash: `- override /{group}: {option}`.")
        if f"'{group}@" in message:
            return schema.create_missing_header_error(file)
    if "does not support sweep type" in message:
        return UsageError("interval(...) needs a search, such as hparams_search=ppo. A sweep takes a list or range().")
    if match := re.match(r"Could not override 'hydra\.(launcher|sweeper)\.([^']+)'", message):
        choice = "hydra/launcher=joblib" if match[1] == "launcher" else "hparams_search=ppo"
        return UsageError(f"The chosen {match[1]} has no key {match[2]}. Check its spelling, or choose one: {choice}.")
    if match := re.match(r"Could not override '([^']+)'\.\nTo append", message):
        return schema.create_unknown_key_error(match[1], schema.create_default_config(_DEFAULT_TARGETS))
    message = message.partition("\nConfig search path:")[0].partition("\nSee https://")[0]
    if override := getattr(error, "override", None):
        message = message.splitlines()[-1]
        if override.endswith((".yaml", ".yml")) and "=" not in override:
            return UsageError(f"{override}: DIR/experiment/NAME.yaml is used as --config-dir DIR +experiment=NAME.")
        message = (
            f"Cannot read the argument {override!r}: {message}. Settings are KEY=VALUE. A value with special "
            "characters needs quotes for both the shell and Hydra: \"KEY='VALUE'\"."
        )
    cause = f"\n{str(error.__cause__).splitlines()[0]}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
    return UsageError(message.strip() + cause)

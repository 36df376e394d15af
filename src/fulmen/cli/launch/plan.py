"""From the config that Hydra has composed to the plan of a job: a new run, or the resumption of a saved one."""

from pathlib import Path
from typing import NamedTuple, cast

from hydra.conf import HydraConf
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fulmen.cli.composition import schema
from fulmen.cli.composition.interpolation import convert_omegaconf_error
from fulmen.cli.composition.overrides import get_override_key, get_task_overrides
from fulmen.cli.composition.resolve import resolve_config
from fulmen.cli.composition.warm_start import WarmStart
from fulmen.cli.launch.resume import Resumption, plan_resume
from fulmen.config.tree import Config


class JobPlan(NamedTuple):
    config: Config
    resumption: Resumption = Resumption()
    warm_start: WarmStart | None = None
    """The source of `init_from`, if planning has already read it."""


def plan_job(composed: DictConfig, hydra_config: HydraConf) -> JobPlan:
    settings = convert_composed_config(composed)
    schema.check_composed_sections(settings, hydra_config.runtime.choices)
    if settings.get("resume"):
        overridden_keys = [get_override_key(override) for override in get_task_overrides(hydra_config)]
        return JobPlan(*plan_resume(settings, overridden_keys))
    warm_start = WarmStart(_resolve_init_from(composed)) if settings.get("init_from") else None
    sources = reversed(hydra_config.runtime.config_sources)
    config_directories = [Path(source.path) for source in sources if source.schema == "file"]
    return JobPlan(resolve_config(settings, config_directories, warm_start), warm_start=warm_start)


def _resolve_init_from(composed: DictConfig) -> str:
    """Its interpolations can refer only to explicit settings, since the defaults depend on the source run."""
    try:
        return str(composed.init_from)
    except OmegaConfBaseException as error:
        raise convert_omegaconf_error(error) from None


def convert_composed_config(composed: DictConfig) -> Config:
    """Return the keys that a file or the command line has set, with interpolations left as they are."""
    settings = cast(Config, OmegaConf.to_container(composed))
    return {key: value for key, value in settings.items() if value != MISSING}

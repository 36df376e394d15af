"""The private temporary directory through which rank 0 configures its child ranks and forms their process group."""

import dataclasses
import pickle
import sys
import types
from pathlib import Path

import cloudpickle
import gymnasium as gym

from fulmen.cli.launch.resume import Resumption
from fulmen.config.tree import Config, iterate_leaves
from fulmen.envs.registry import get_env_family, get_spec, is_stock_env


@dataclasses.dataclass(frozen=True)
class RankAssignment:
    """What a child rank needs beyond the `config.yaml` in `run_directory`."""

    run_directory: Path
    resumption: Resumption
    env_specs: list[gym.envs.registration.EnvSpec]
    """Registrations that a script or a notebook may have made."""
    main_objects: dict[str, object]
    """The objects that the config names in `__main__`. A child rank never runs the user's script."""

    def install_definitions(self) -> None:
        gym.registry.update({spec.id: spec for spec in self.env_specs})
        if self.main_objects:
            sys.modules["__main__"] = types.ModuleType("__main__")
            vars(sys.modules["__main__"]).update(self.main_objects)


def create_assignment(config: Config, run_directory: Path, resumption: Resumption) -> RankAssignment:
    env_specs = [get_spec(source) for source in (config["env"]["id"], config["eval"]["env"]) if _needs_spec(source)]
    main_names = [str(value).split(".")[1] for _, value in iterate_leaves(config) if str(value).startswith("__main__.")]
    main_objects = {name: value for name, value in vars(sys.modules["__main__"]).items() if name in main_names}
    return RankAssignment(run_directory, resumption, env_specs, main_objects)


def _needs_spec(source: object) -> bool:
    """Return whether `source` is an id that importing a module does not register."""
    if not isinstance(source, str) or source.rpartition(":")[0] not in ("", "__main__"):
        return False
    return not is_stock_env(source) and get_env_family(source) != "atari"


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    directory: Path

    @property
    def init_method(self) -> str:
        return f"file://{self.directory}/store"

    def write_assignment(self, assignment: RankAssignment) -> None:
        (self.directory / "assignment.pickle").write_bytes(cloudpickle.dumps(assignment))

    def read_assignment(self) -> RankAssignment:
        return pickle.loads((self.directory / "assignment.pickle").read_bytes())

    def mark_rank_ready(self, rank: int) -> None:
        (self.directory / f"ready-{rank}").touch()

    def count_ready_ranks(self) -> int:
        return len(list(self.directory.glob("ready-*")))

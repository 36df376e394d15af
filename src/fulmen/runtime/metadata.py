"""A typed view of what a checkpoint says about its run."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from fulmen.runtime.checkpoint import KEY, read_checkpoint
from fulmen.runtime.plain import unpack_state


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    algorithm_name: str
    policy_parameters: dict[str, Any]
    """From `Policy.get_constructor_parameters`."""
    env_steps: int
    logged_steps: int
    """`env_steps` in the last row that the loggers received."""
    rank_count: int
    device_type: str
    """Of the learner: "cpu" or "cuda"."""
    score: float | None
    """The evaluation return of these weights, if they have been evaluated."""
    is_final: bool
    """Whether the run had reached its budget or a stopping rule."""
    config: dict[str, Any] | None
    """None in the checkpoints of Lightning's `ModelCheckpoint`, and in earlier releases' runs from Python."""
    evaluation_settings: dict[str, Any] | None
    """The settings that `score` depends on. None in format 1."""
    replay_names: tuple[str, ...]
    """The files beside the checkpoint that hold each rank's replay."""

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> Self:
        saved = checkpoint[KEY]
        env_steps = int(saved["clock"]["env_steps"])
        return cls(
            algorithm_name=saved["algorithm"],
            policy_parameters=unpack_state(saved["policy"]),
            env_steps=env_steps,
            logged_steps=saved["ranks"][0]["reporter"]["latest"].get("env_steps", 0),
            rank_count=len(saved["ranks"]),
            device_type="cpu" if (saved["ranks"][0]["generators"] or {}).get("cuda") is None else "cuda",
            score=saved["score"],
            is_final=bool(saved.get("is_final")) or env_steps >= saved["total_steps"],
            config=saved.get("config") or None,
            evaluation_settings=saved.get("evaluation") or None,
            replay_names=tuple(Path(name).name for name in saved.get("replay_files", [])),
        )


def read_metadata(path: Path) -> CheckpointMetadata:
    return CheckpointMetadata.from_checkpoint(read_checkpoint(path))

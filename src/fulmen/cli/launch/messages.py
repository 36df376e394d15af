"""The lines that a run prints when it starts and when it ends."""

import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from fulmen.algorithms.base import Algorithm
from fulmen.callbacks.summary import RunSummary, format_run_title
from fulmen.cli.composition.hardware import Hardware
from fulmen.config.tree import Config
from fulmen.data.experience import Experience
from fulmen.nn.encoders import describe_encoders

log = logging.getLogger(__name__)


def log_setup(
    config: Config, algorithm: Algorithm, experience: Experience, hardware: Hardware, run_directory: Path
) -> None:
    spaces, rank_count = experience.spaces, hardware.rank_count
    batch_size = algorithm.make_data_request(experience.get_data_spec()).batch_size
    actor_count = config["collector"].get("actors")
    on_actors = f" on {actor_count * rank_count} Ray actor(s)" if actor_count else ""
    per_rank = f" ({batch_size:,} on each rank)" if rank_count > 1 else ""
    title, buffer_name = format_run_title(algorithm, config), type(experience.buffer).__name__
    log.info(f"{title}, {buffer_name}, {config['total_steps']:,} steps, seed {config['seed']}")
    log.info(f"  preset   {config['preset']}")
    log.info(f"  devices  {hardware}, {experience.num_envs * rank_count * (actor_count or 1)} env(s){on_actors}")
    log.info(f"  batch    {batch_size * rank_count:,} transitions per update{per_rank}")
    log.info(f"  encoder  {describe_encoders(algorithm.policy)}")
    if spaces.masks:
        log.info(f"  masks    using action_mask from the {'observation' if spaces.mask_in_obs else 'info'}")
    log.info(f"  run_dir  {run_directory}")


def log_outcome(summary: RunSummary, algorithm: Algorithm) -> None:
    line = f"{summary.status.capitalize()} at {summary.env_steps:,} steps, after {summary.wall_seconds:.1f} s."
    if summary.eval_episodes:
        line += (
            f" Evaluation return {summary.eval_return_mean:.5g} ± {summary.eval_return_std:.3g}"
            f" over {summary.eval_episodes} episodes."
        )
        if cut_fraction := algorithm.reporter.latest.get("eval/cut_fraction"):
            line += f" {cut_fraction:.0%} of them had not ended, and were cut."
    log.info(line)


def format_train_command(overrides: Sequence[str]) -> str:
    """Return a shell command that trains, with the program that the user started."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("train.py") else ["fulmen", "train"]
    return shlex.join([*program, *overrides])


def format_training_call(overrides: Sequence[str]) -> str:
    return f"fulmen.run_training({', '.join(map(repr, overrides))})"

"""Fulmen's part of a checkpoint, as far as an algorithm writes and reads it."""

import logging
from typing import Any, NamedTuple

from torch import nn

from fulmen.context import RunContext
from fulmen.env_references import conceal_references
from fulmen.errors import DivergenceError, UsageError
from fulmen.nn.policy import Policy
from fulmen.protocol import DataSource
from fulmen.runtime.checkpoint import FORMAT_VERSION, KEY
from fulmen.runtime.plain import pack_state, unpack_state
from fulmen.runtime.randomness import get_generator_states

log = logging.getLogger(__name__)


class ResumeState(NamedTuple):
    """What one rank can restore only once the weights and the optimizers are on their device."""

    algorithm: dict[str, Any]
    experience: dict[str, Any]
    generators: dict[str, Any] | None
    total_steps: int
    lr: float


def check_policy_saveable(policy: Policy) -> None:
    """Fail at start-up if the policy could not be saved."""
    parameters = conceal_references(policy.get_constructor_parameters())
    pack_state(parameters)
    if (encoder := parameters["model"]["encoder"]) and "<" in encoder["_target_"]:
        log.warning(
            f"The encoder {encoder['_target_']} has no name to import it by, so this run can be resumed but "
            "`load_policy` cannot open it. Define it at the top of a module."
        )
    if changed_paths := [path for path, layer in parameters["structure_changes"].items() if layer]:
        log.warning(
            f"policy.{changed_paths[0]} was changed after the policy was constructed, so `load_policy` cannot rebuild "
            f"it. Make the change in the constructor of a subclass of {type(policy).__name__}."
        )


def check_weights_finite(module: nn.Module, env_steps: int) -> None:
    for name, parameter in module.named_parameters():
        if not parameter.isfinite().all():
            raise DivergenceError(f"The weights {name} are not finite at env step {env_steps:,}.")


def dump_run_state(
    algorithm_name: str, algorithm_state: dict[str, Any], context: RunContext, source: DataSource
) -> dict[str, Any]:
    """Return the entries of `checkpoint[KEY]`. A collective, unless `context.is_isolated`."""
    clock, ranks = context.clock, context.ranks
    state = {
        "algorithm": algorithm_state,
        "experience": source.get_rank_state(include_envs=not (context.is_isolated or clock.is_iterating)),
        "reporter": context.reporter.state_dict(),
        "generators": get_generator_states(ranks.device),
    }
    if context.is_isolated:  # the other ranks will start from this one's state, with random streams of their own
        states = [state] + [state | {"generators": None}] * (ranks.size - 1)
    else:
        states = ranks.gather_objects(state)
    return {
        "format": FORMAT_VERSION,
        "algorithm": algorithm_name,
        "policy": pack_state(conceal_references(context.request.policy.get_constructor_parameters())),
        "clock": clock.state_dict(),
        "score": context.reporter.score,
        "interface_wrappers": source.list_interface_wrappers(),
        "total_steps": clock.total_steps,
        "num_envs": source.get_data_spec().num_envs,
        "ranks": pack_state(states),
        "is_evaluation_due": context.is_evaluation_due,
    }


def load_run_state(checkpoint: dict[str, Any], algorithm_name: str, context: RunContext, num_envs: int) -> ResumeState:
    """Restore `context` from `checkpoint`, and return the rest of this rank's state."""
    saved = checkpoint[KEY]
    fixed_settings = {
        "algo": (saved["algorithm"], algorithm_name),
        "trainer.devices": (len(saved["ranks"]), context.ranks.size),
        "env.num_envs": (saved["num_envs"], num_envs),
    }
    for key, (saved_value, value) in fixed_settings.items():
        if saved_value != value:
            raise UsageError(f"The checkpoint was made with {key}={saved_value}, and cannot resume with {value}.")
    state = unpack_state(saved["ranks"][context.ranks.rank])
    context.clock.load_state_dict(saved["clock"])
    context.reporter.load_state_dict(state["reporter"])
    context.is_evaluation_due = saved.get("is_evaluation_due", False)
    lr = float(checkpoint["optimizer_states"][0]["param_groups"][0]["lr"])
    return ResumeState(state["algorithm"], state["experience"], state["generators"], saved["total_steps"], lr)

"""`fulmen export`."""

import argparse
import sys
from typing import Any

from fulmen.analysis.export import export_onnx, get_invalid_action
from fulmen.analysis.loading import extract_policy
from fulmen.config.factories import list_wrappers
from fulmen.envs.running_statistics import describe_missing_statistics
from fulmen.envs.wrapper_kinds import find_interface_wrappers
from fulmen.errors import UsageError
from fulmen.runtime.checkpoint import KEY, find_checkpoint, read_checkpoint
from fulmen.runtime.outputs import check_writable


def main(arguments: argparse.Namespace) -> int:
    if arguments.out.suffix.lower() != ".onnx":
        raise UsageError(f"--out {arguments.out} should end in .onnx.")
    check_writable(arguments.out)
    checkpoint = read_checkpoint(find_checkpoint(arguments.run, f"{arguments.checkpoint}.ckpt"))
    wrappers = _get_interface_wrappers(checkpoint[KEY])
    if "NormalizeObservation" in wrappers:
        print(describe_missing_statistics(["NormalizeObservation"]), file=sys.stderr)
    wrapper_names = ", ".join(wrappers)
    if wrapper_names and not arguments.wrapped:
        raise UsageError(
            f"This run's env.wrappers may change observations or actions, and an ONNX file cannot include them: "
            f"{wrapper_names}.\nPass --wrapped to export the policy for the wrapped env, and apply the same wrappers "
            "where you run it."
        )
    policy = extract_policy(checkpoint, arguments.trust)
    session = export_onnx(policy, arguments.out)

    print(f"Wrote {arguments.out}, which gives the policy's actions in onnxruntime.")
    for role, values in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for value in values:
            dtype, shape = value.type.removeprefix("tensor(")[:-1], ", ".join(map(str, value.shape))
            print(f"  {role:<7} {value.name}  {dtype}  [{shape}]")
    if wrapper_names:
        print(f"Inputs and outputs are those of the env wrapped in {wrapper_names}.")
    if policy.spaces.frame_stack > 1:
        print(f"An observation is a stack of the last {policy.spaces.frame_stack} frames, the oldest first.")
    if policy.state_size:
        print("state is all zeros at an episode's start, and then the previous step's next_state.")
    outputs = zip(session.get_outputs(), policy.spaces.action_parts, strict=False)
    invalid_actions = ", ".join(f"{output.name}={get_invalid_action(part)[0]}" for output, part in outputs)
    print(f"An input with a NaN or an infinity gives {invalid_actions}.")
    return 0


def _get_interface_wrappers(saved: dict[str, Any]) -> list[str]:
    """Training classifies the wrappers, since it has their classes. Format 1 has only the names in its config."""
    if "interface_wrappers" in saved:
        return [str(name) for name in saved["interface_wrappers"]]
    wrappers = list_wrappers(saved["config"]["env"]) if saved.get("config") else []
    return find_interface_wrappers(str(item.get("_target_") if isinstance(item, dict) else item) for item in wrappers)

"""The arguments of the commands other than `train`. They are parsed before PyTorch is imported."""

import argparse
from pathlib import Path

_RUN_HELP = "a run directory or a .ckpt file"


def _parse_count(text: str) -> int:
    number = float(text)
    if not number.is_integer() or number < 0:
        raise argparse.ArgumentTypeError(f"{text} is not a non-negative integer")
    return int(number)


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _create_policy_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"fulmen {command}", description=description)
    parser.add_argument("run", type=_parse_path, metavar="RUN_DIR", help=_RUN_HELP)
    parser.add_argument("--checkpoint", type=str.lower, choices=["last", "best"], default="last")
    parser.add_argument(
        "--trust", action="store_true", help="import the envs, wrappers and encoders that the run names"
    )
    return parser


def create_eval_parser() -> argparse.ArgumentParser:
    parser = _create_policy_parser("eval", "Evaluate a run's policy.")
    parser.add_argument("--episodes", type=_parse_count, default=100, metavar="N", help="default: 100")
    parser.add_argument("--sample", action="store_true", help="sample actions instead of taking the mode")
    parser.add_argument("--seed", type=_parse_count, metavar="N", help="default: one that training did not use")
    parser.add_argument("--env", metavar="ID", help="another env with the same spaces")
    parser.add_argument("--env-kwargs", nargs="+", default=[], metavar="KEY=VALUE", help="other env settings")
    parser.add_argument("--video", type=_parse_path, metavar="FILE", help="record one episode, as .mp4 or .gif")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def create_export_parser() -> argparse.ArgumentParser:
    parser = _create_policy_parser("export", "Write a run's deterministic policy as ONNX.")
    parser.add_argument(
        "--out", type=_parse_path, default=Path("policy.onnx"), metavar="FILE", help="default: policy.onnx"
    )
    parser.add_argument(
        "--wrapped", action="store_true", help="export for the observations and actions of the run's env.wrappers"
    )
    return parser


def create_report_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fulmen report", description="Compare runs: a page, figures and tables.")
    parser.add_argument("directories", nargs="+", type=_parse_path, metavar="DIR", help="runs, or their parents")
    parser.add_argument("--metric", metavar="COLUMN", help="a column of metrics.csv to rank by (default: the return)")
    parser.add_argument("--lower-is-better", action="store_true", help="rank the lowest score first, as for a cost")
    parser.add_argument("--out", type=_parse_path, default=Path("report"), metavar="DIR", help="default: report")
    return parser


PARSERS = {"eval": create_eval_parser, "report": create_report_parser, "export": create_export_parser}

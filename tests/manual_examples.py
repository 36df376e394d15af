"""Runs the fenced code blocks of a Markdown page in this process, with small budgets."""

import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import run_cli

TOTAL_STEPS = 300
RESUMED_TOTAL_STEPS = 1100
EVALUATION_OVERRIDES = ("eval.episodes=1", "eval.every_steps=0", "eval.max_episode_steps=50")
FILE_MARKER = "# file: "


class CodeBlock(NamedTuple):
    language: str
    code: str


def read_code_blocks(page):
    matches = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [CodeBlock(*match) for match in matches]


def write_example_files(page):
    """Write each block that starts with `FILE_MARKER` into the working directory."""
    for block in read_code_blocks(page):
        if block.code.startswith(FILE_MARKER):
            name, _, text = block.code.removeprefix(FILE_MARKER).partition("\n")
            path = Path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            sys.modules.pop(path.stem, None)  # another page may have imported a module of this name


def run_command(line, extra_overrides=()):
    """Run a `fulmen` or `train.py` command. Other commands, such as `make`, are skipped."""
    arguments = shlex.split(line, comments=True)
    if arguments[:2] == ["python", "train.py"]:
        arguments[:2] = ["fulmen", "train"]
    if arguments[:2] == ["fulmen", "train"]:
        arguments = [argument for argument in arguments if not argument.startswith("total_steps=")]
        arguments.append(f"total_steps={RESUMED_TOTAL_STEPS if 'resume=' in line else TOTAL_STEPS}")
        arguments += [*EVALUATION_OVERRIDES, *extra_overrides]
        if "ALE/" in line:
            arguments.append("eval.episodes=0")
        if {"algo=sac", "algo=td3", "algo=ddpg"} & set(arguments):  # their updates are the most expensive
            arguments.append("algo.train_every_steps=16")
        if "collector=local" in extra_overrides:
            arguments = [argument for argument in arguments if not argument.startswith("collector.")]
    if arguments[:1] == ["fulmen"]:
        run_cli(*arguments[1:]).assert_success()


def run_python(code, namespace):
    """A quoted `total_steps=N` is an argument of `run_training`, which then gets `EVALUATION_OVERRIDES` too."""
    code = re.sub(r"total_steps=[\d_e]+", f"total_steps={TOTAL_STEPS}", code)
    override = f'"total_steps={TOTAL_STEPS}"'
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())  # as for a script or a notebook in this directory
        exec(code.replace(override, f"{override}, *{EVALUATION_OVERRIDES}"), namespace)


def run_page(page, extra_overrides=()):
    """The page's Python blocks share one namespace, as the cells of a notebook do."""
    write_example_files(page)
    namespace = {}
    for language, code in read_code_blocks(page):
        if language == "python" and not code.startswith(FILE_MARKER):
            run_python(code, namespace)
        elif language == "bash":
            for line in code.splitlines():
                run_command(line, extra_overrides)

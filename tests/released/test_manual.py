"""The examples in the manual of version 0.1.0 still run. `manual/` holds their code blocks, unchanged."""

from pathlib import Path

import pytest
from harness import Run, run_cli
from manual_examples import read_code_blocks, run_command, run_page, run_python

MANUAL_DIRECTORY = Path(__file__).with_name("manual")


def run_python_blocks(page_name):
    for language, code in read_code_blocks(MANUAL_DIRECTORY / page_name):
        if language == "python":
            run_python(code, {})


@pytest.mark.parametrize("page_name", ["buffers.md", "checkpoints.md", "configuration.md", "own-env.md"])
def test_page_runs(page_name):
    run_page(MANUAL_DIRECTORY / page_name)


def test_python_page_runs_and_subclass_attribute_change_takes_effect():
    run_page(MANUAL_DIRECTORY / "python.md")
    (run,) = (run for run in map(Run, Path("runs").iterdir()) if "kl_coef" in run.config["algo"])
    for total_steps in (1024, 3072):  # rollouts of 512 steps
        run_cli("train", f"resume={run.directory}", f"total_steps={total_steps}").assert_success()
    assert [penalty > 0 for penalty in run.read_column("loss/penalty")] == [True, False, True, False, False, False]


def test_readme_example_loads_policy():
    run_command("fulmen train algo=sac env=Pendulum-v1 run_dir=runs/sac")
    run_python_blocks("README.md")


def test_onnx_example_runs_exported_policy():
    run_command("fulmen train algo=dqn run_dir=runs/buffers/0")
    run_command("fulmen export runs/buffers/0 --out policy.onnx")
    run_python_blocks("after-training.md")

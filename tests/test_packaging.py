import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from harness import ROOT, run_cli, run_subprocess
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def test_every_dependency_has_a_pin_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line.partition("#")[0].strip() for line in (ROOT / "constraints.txt").read_text().splitlines()]
    pins = {canonicalize_name(line.partition("==")[0]): line.partition("==")[2] for line in lines if line}
    extras = [item for items in project["optional-dependencies"].values() for item in items]
    for requirement in map(Requirement, project["dependencies"] + extras):
        if requirement.name != "fulmen":
            assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)]), requirement


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_train_without_python_3_14_says_so_and_creates_nothing():
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, name)
    result = run_subprocess(shutil.which("make"), "train", env={"PATH": str(Path("empty").absolute())}, timeout=20)
    assert result.exit_code != 0 and "needs Python 3.14" in result.stderr and "make PYTHON=" in result.stderr
    assert not Path(".venv").exists()


def test_a_missing_box2d_names_the_build_without_isolation(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    run_cli("train", "env=LunarLander-v3").assert_usage_error("pip install swig", "--no-build-isolation box2d-py")

from pathlib import Path

import pytest
import yaml
from harness import run_cli

HEADER = "# @package _global_\n"
EXPERIMENT = f"{HEADER}# réglage\ndefaults:\n  - override /env: Acrobot-v1\nseed: 3\n"


def run_cfg_job(content, *overrides, path="my/experiment/x.yaml"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return run_cli("train", "--config-dir", "my", *(overrides or ["+experiment=x"]), "--cfg", "job")


@pytest.mark.parametrize(
    "content",
    [
        EXPERIMENT.encode("utf-16"),
        EXPERIMENT.encode("utf-8-sig"),
        EXPERIMENT.replace("\n", "\r"),
        EXPERIMENT.replace("_global_", "_global_  # top level"),
        EXPERIMENT + "algo:\n  # lr: 0.1\nenv:\n  # num_envs: 2\n",
        EXPERIMENT + "algo:\n  target_kl: None\n",
    ],
    ids=["utf-16", "byte-order mark", "carriage returns", "header comment", "empty sections", "None"],
)
def test_variants_of_an_experiment_file_give_its_settings(content):
    config = yaml.safe_load(run_cfg_job(content).assert_success().stdout)
    assert (config["seed"], config["env"]["id"], config["algo"]["_target_"]) == (3, "Acrobot-v1", "fulmen.PPO")


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        (EXPERIMENT.encode("cp1252"), ["x.yaml", "UTF-8"]),
        ("seed: 3\n", ["experiment/x.yaml", "# @package _global_"]),
        ("defaults:\n  - override /algo: dqn\n", ["experiment/x.yaml", "# @package _global_"]),
        (HEADER + "defaults:\n  - override algo: dqn\n", ["override /algo: dqn"]),
        (HEADER + "defaults:\n  - override /algos: dqn\n", ["Did you mean algo?"]),
        (HEADER + "algo.lr: 0.5\n", ["`algo:`", "`lr:`"]),
        (HEADER + "env:\n  kwargs.g: 9.0\n", ["`kwargs:`", "`g:`"]),
        (HEADER + "algo:\nlr: 0.5\n", ["Did you mean algo.lr?"]),
        (HEADER + "algo:\n\tlr: 0.5\n", ["line 3", "tabs"]),
        (HEADER + "compile: false\nseed:\u00a03\nthreads: 1\n", ["line 3", r"seed:\xa03"]),
        (HEADER + "seed:\u00a03\nthreads: 1\n", ["line 2", "no-break space"]),
        (HEADER + "seed=3\n", ["key: value"]),
        (HEADER + "- seed: 3\n", ["mapping"]),
        (HEADER + "suggest:\n  env: CartPole-v1\n", ["suggest: {env: {id: ID}}"]),
    ],
)
def test_an_invalid_experiment_file_is_refused_with_its_cause(content, phrases):
    run_cfg_job(content).assert_usage_error(*phrases)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (HEADER + "algo:\n  _target_: fulmen.PPO\n", "env=ID"),
        ("algo:\n  _target_: fulmen.PPO\n", "# @package _global_"),
        (HEADER + "algo:\n  lr: 0.1\n", "algo._target_"),
    ],
)
def test_an_invalid_algorithm_file_is_refused_with_its_cause(content, phrase):
    run_cfg_job(content, "algo=mine", path="my/algo/mine.yaml").assert_usage_error(phrase)


def test_presets_are_read_like_other_files():
    path = "my/presets/ppo/MountainCar-v0.yaml"
    result = run_cfg_job("total_steps: 777\nalgo:\n".encode("utf-16"), "env=MountainCar-v0", path=path)
    assert yaml.safe_load(result.assert_success().stdout)["total_steps"] == 777
    run_cfg_job("algo: [\n", "env=MountainCar-v0", path=path).assert_usage_error("MountainCar-v0.yaml")


@pytest.mark.parametrize("arguments", [["--config-dir=~/my"], ["--config-dir", "~/my"]])
def test_the_config_directory_may_start_with_a_tilde(arguments):
    Path("home/my/experiment").mkdir(parents=True)
    Path("home/my/experiment/x.yaml").write_text(EXPERIMENT)
    assert (
        yaml.safe_load(run_cli("train", *arguments, "+experiment=x", "--cfg", "job").assert_success().stdout)["seed"]
        == 3
    )


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["+experiment=x"], "--config-dir"),
        (["my/x.yaml"], "+experiment=NAME"),
        (["-m", "algo.lr=interval(0,1)"], "hparams_search"),
        (["-m", "hydra.launcher.n_jobs=2"], "hydra/launcher=joblib"),
    ],
)
def test_invalid_arguments_are_refused_with_their_cause(arguments, phrase):
    run_cli("train", *arguments).assert_usage_error(phrase)

from pathlib import Path

import pytest
from harness import ROLLOUT_SMOKE_TEST, Run, run_cli

SMALL = (*ROLLOUT_SMOKE_TEST, "total_steps=64", "env.num_envs=2", "eval.episodes=1", "compile=false")


def write_experiment(name, text):
    Path("my/experiment").mkdir(parents=True, exist_ok=True)
    Path(f"my/experiment/{name}.yaml").write_text(f"# @package _global_\n{text}\n")


def find_seeds_by_directory():
    return {str(path.parent): Run(path.parent).config["seed"] for path in Path().rglob("summary.json")}


@pytest.mark.parametrize(
    "override",
    ["run_dir=~/sweep", "hydra.sweep.dir=~/sweep", "run_dir=${oc.env:HOME}/sweep", "+experiment=at_home"],
)
def test_run_dir_holds_one_directory_per_job(override):
    write_experiment("at_home", "run_dir: ~/sweep")
    run_cli("train", "-m", "--config-dir", "my", *SMALL, "seed=1,2", override).assert_success()
    assert find_seeds_by_directory() == {"home/sweep/0": 1, "home/sweep/1": 2}
    assert sorted(path.name for path in Path().iterdir()) == ["home", "my"]
    assert Path("home/sweep/multirun.yaml").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["seed=1,2", "run_dir=out/${seed}"], {"out/1": 1, "out/2": 2}),
        (["seed=1,2", "run_dir=out/job${hydra:job.num}"], {"out/job0": 1, "out/job1": 2}),
        (["seed=1,2", "run_dir=out/${env.id}"], {"out/CartPole-v1/0": 1, "out/CartPole-v1/1": 2}),
        (["seed=1", "algo.lr=1e-3,1e-4", "run_dir=out/${seed}"], {"out/1/0": 1, "out/1/1": 1}),
        (["+experiment=first,second"], {"out/0": 1, "out/1": 2}),
    ],
)
def test_jobs_with_a_run_dir_of_their_own_never_share_it(overrides, expected):
    write_experiment("first", "run_dir: out\nseed: 1")
    write_experiment("second", "run_dir: out\nseed: 2")
    run_cli("train", "-m", "--config-dir", "my", *SMALL, *overrides).assert_success()
    assert find_seeds_by_directory() == expected


def test_a_timestamp_in_run_dir_is_the_same_for_all_jobs():
    run_cli("train", "-m", *SMALL, "seed=1,2", "run_dir=out/${now:%f}").assert_success()
    (sweep_directory,) = Path("out").iterdir()
    assert sorted(path.name for path in sweep_directory.iterdir()) == ["0", "1", "multirun.yaml"]


def test_resumed_jobs_stay_in_their_directories():
    run_cli("train", "-m", *SMALL, "seed=1,2", "run_dir=sweep").assert_success()
    run_cli("train", "-m", "resume=sweep/0,sweep/1", "total_steps=128", "run_dir=again").assert_success()
    assert [Run(f"sweep/{index}").summary["env_steps"] for index in range(2)] == [128, 128]
    assert [path.name for path in Path("again").iterdir()] == ["multirun.yaml"]


def test_an_unwritable_run_dir_is_refused():
    Path("file").touch()
    run_cli("train", "-m", *SMALL, "seed=1,2", "run_dir=file/sweep").assert_usage_error("run_dir=file/sweep")

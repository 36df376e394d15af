from pathlib import Path

import filelock
import optuna
import pytest
from harness import ROLLOUT_SMOKE_TEST, Run, are_state_dicts_equal, run_cli, train

SEARCH = (
    "hparams_search=ppo",
    *ROLLOUT_SMOKE_TEST,
    "total_steps=256",
    "env.num_envs=2",
    "algo.epochs=1",
    "compile=false",
)
STORAGE = "sqlite:///search.db"


def load_trials():
    (study_name,) = optuna.get_all_study_names(STORAGE)
    return optuna.load_study(study_name=study_name, storage=STORAGE).trials


@pytest.mark.parametrize("directory_overrides", [[], ["run_dir=runs/search"]])
def test_a_stored_search_continues_with_its_interrupted_trial(directory_overrides):
    Path("interrupt_count").touch()
    callback = "callbacks.interrupt._target_=sweep_callbacks.InterruptsTrialOneOnce"
    command = ("train", *SEARCH, callback, f"hydra.sweeper.storage={STORAGE}", *directory_overrides)
    assert run_cli(*command, "hydra.sweeper.n_trials=4").exit_code == 130
    assert [trial.state.name for trial in load_trials()] == ["COMPLETE", "RUNNING"]

    result = run_cli(*command, "hydra.sweeper.n_trials=3").assert_success()
    assert result.stderr == "" and "The best trial scored" in result.stdout
    (search_directory,) = Path("runs").iterdir()
    trials = load_trials()
    assert len({trial.params["algo.lr"] for trial in trials}) == len(trials) == 4
    for trial in trials:
        run = Run(search_directory / str(trial.number))
        assert (trial.value, trial.params["algo.lr"]) == (run.summary["eval_return_mean"], run.config["algo"]["lr"])
    assert Path("interrupt_count").read_text() == "."  # trial 1 did not take step 128 again
    uninterrupted = train(*SEARCH[1:], *(f"{key}={value}" for key, value in trials[1].params.items()))
    assert are_state_dicts_equal(Run(search_directory / "1").weights, uninterrupted.weights)


def test_searches_with_different_settings_are_different_studies():
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        run_cli(
            "train", *SEARCH, f"env={env_id}", f"hydra.sweeper.storage={STORAGE}", "hydra.sweeper.n_trials=1"
        ).assert_success()
    assert len(optuna.get_all_study_names(STORAGE)) == 2


def test_a_study_that_another_process_is_running_is_refused():
    with filelock.FileLock("search/.study.lock"):
        run_cli("train", *SEARCH, f"hydra.sweeper.storage={STORAGE}", "run_dir=search").assert_usage_error(
            "Another process"
        )


@pytest.mark.parametrize("storage", ["search.db", "sqlite:///missing/search.db"])
def test_an_unusable_storage_is_refused(storage):
    run_cli("train", *SEARCH, f"hydra.sweeper.storage={storage}").assert_usage_error(
        "hydra.sweeper.storage", "sqlite:///"
    )


@pytest.mark.parametrize("storage", ["null", STORAGE])
def test_a_search_whose_trials_all_fail_reports_an_error(storage):
    result = run_cli("train", *SEARCH, "algo.lr=-1", f"hydra.sweeper.storage={storage}", "hydra.sweeper.n_trials=2")
    assert (
        result.exit_code == 1
        and "Every trial of the search failed" in result.stderr
        and "Traceback" not in result.stderr
    )


def test_an_experiment_file_can_select_a_search():
    Path("my/experiment").mkdir(parents=True)
    Path("my/experiment/tune.yaml").write_text("# @package _global_\ndefaults:\n  - override /hparams_search: ppo\n")
    run_cli(
        "train", "--config-dir", "my", "+experiment=tune", *SEARCH[1:], "hydra.sweeper.n_trials=1", "run_dir=out"
    ).assert_success()
    assert Run("out/0").summary["status"] == "finished"


def test_showing_the_config_starts_no_search():
    assert run_cli("train", *SEARCH, "--cfg", "job").assert_success().stdout.count("total_steps: 256") == 1
    assert not Path("runs").exists()

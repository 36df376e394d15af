import numpy as np
import pytest
from harness import (
    ROLLOUT_SMOKE_TEST,
    TRAIN_COMMAND,
    Run,
    are_state_dicts_equal,
    extract_wandb_history,
    read_wandb_records,
    run_subprocess,
    train,
)
from toy_envs import SAVE_EACH_RANK, load_saved_ranks

import fulmen

TWO_RANKS = ("trainer.devices=2", SAVE_EACH_RANK)


class RankDependentKL(fulmen.PPO):
    def loss(self, batch):
        per_sample, metrics = super().loss(batch)
        return fulmen.Loss(per_sample, metrics | {"train/approx_kl": per_sample.new_tensor(float(self.ranks.rank))})


def test_two_ranks_train_one_model_in_one_run_directory_and_repeat_exactly():
    arguments = (*ROLLOUT_SMOKE_TEST, *TWO_RANKS, "total_steps=2048", "compile=true", "model.normalize_obs=true")
    result = run_subprocess(*TRAIN_COMMAND, *arguments, "run_dir=run", "logger=wandb").assert_success()
    assert result.stderr == ""
    assert "2 CPU ranks" in result.stdout and "256 transitions per update (128 on each rank)" in result.stdout
    first, second = load_saved_ranks()
    assert are_state_dicts_equal(first["weights"], second["weights"])
    assert not are_state_dicts_equal(first["obs"], second["obs"])
    assert Run().read_column("env_steps") == [512, 1024, 1536, 2048]
    assert [row["env_steps"] for row in extract_wandb_history(read_wandb_records("run"))] == [512, 1024, 1536, 2048]
    assert are_state_dicts_equal(Run().weights, train(*arguments, run_directory="repeated").weights)


def test_ranks_with_different_episodes_and_kl_stay_synchronized(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    run = train(
        *("env=toy_envs:Counter-v0", "env.kwargs.length=[2,1000]", "env.num_envs=1", "buffer.rollout_length=50"),
        *(
            "total_steps=200",
            "algo._target_=test_ranks.RankDependentKL",
            "algo.target_kl=0.1",
            "eval.episodes=0",
            *TWO_RANKS,
        ),
    )
    assert run.read_column("episode/return") == [2, 2]
    assert [rank["updates"] for rank in load_saved_ranks()] == [2, 2]


@pytest.mark.parametrize("devices", [2, 3])
def test_normalisers_hold_the_moments_of_all_ranks(devices):
    values = [0, 10, 5][:devices]
    settings = ("env=toy_envs:Constant-v0", f"env.kwargs.value={values}", "model.normalize_obs=true")
    train(*ROLLOUT_SMOKE_TEST, *settings, "algo.normalize_rewards=true", f"trainer.devices={devices}", SAVE_EACH_RANK)
    first, *others = load_saved_ranks()
    assert first["weights"]["policy.normalizer.packed"][1:].tolist() == pytest.approx([5, np.var(values)])
    assert len(others) == devices - 1
    assert all(are_state_dicts_equal(first["weights"], other["weights"]) for other in others)

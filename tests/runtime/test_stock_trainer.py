import sys
from pathlib import Path

import pytest
from harness import are_state_dicts_equal, fit, run_subprocess, train
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from toy_envs import load_saved_ranks

import fulmen


def test_a_stock_trainer_gives_the_weights_of_the_command_line():
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(), total_steps=2048)
    ppo = fulmen.PPO(experience.spaces, seed=3)
    Trainer(max_epochs=-1, accelerator="cpu").fit(ppo, experience)
    assert are_state_dicts_equal(ppo.state_dict(), train("preset=none", "total_steps=2048", "seed=3").weights)


def test_stock_callbacks_and_loggers_work():
    evaluation = fulmen.Evaluation(every_steps=256)
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(32), total_steps=10**6, evaluation=evaluation)
    best = ModelCheckpoint("best", monitor="eval/return", mode="max")
    periodic = ModelCheckpoint("periodic", every_n_train_steps=2, save_top_k=-1)
    stopping = EarlyStopping("eval/return", mode="max", min_delta=1000, patience=3)
    ppo = fulmen.PPO(experience.spaces)
    fit(ppo, experience, best, periodic, stopping, enable_checkpointing=True, logger=CSVLogger("logs"))
    assert ppo.clock.env_steps == 4 * 256
    assert fulmen.load_policy(best.best_model_path).act([0, 0, 0, 0])[0] in (0, 1)
    assert len(list(Path("periodic").iterdir())) == 2
    assert "eval/return" in Path("logs/lightning_logs/version_0/metrics.csv").read_text()


SCRIPT = """
import sys, fulmen, toy_envs
from pytorch_lightning import Trainer

if __name__ == "__main__":
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(16), total_steps=1024)
    ppo = fulmen.PPO(experience.spaces, fulmen.Model(normalize_obs=True))
    callback = toy_envs.SaveEachRank()
    trainer = Trainer(max_epochs=-1, accelerator="cpu", devices=2, strategy=sys.argv[1], callbacks=callback)
    trainer.fit(ppo, experience)
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_stock_ddp_keeps_the_ranks_identical(strategy, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("script.py").write_text(SCRIPT)
    run_subprocess(sys.executable, "script.py", strategy).assert_success()
    first, second = load_saved_ranks()
    assert first["updates"] == second["updates"] == 40
    assert are_state_dicts_equal(first["weights"], second["weights"])
    assert not are_state_dicts_equal(first["obs"], second["obs"])


@pytest.mark.parametrize("arguments", [{"precision": "64-true"}, {"gradient_clip_val": 1.0}])
def test_trainer_settings_that_would_be_ignored_are_rejected(arguments):
    experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer())
    with pytest.raises(Exception, match=r"not supported|max_grad_norm"):
        fit(fulmen.PPO(experience.spaces), experience, **arguments)

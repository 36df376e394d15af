"""`algo.lr_schedule=adaptive`, and `algo.minibatches`."""

import pytest
import torch
from gymnasium import spaces
from harness import ROLLOUT_SMOKE_TEST, are_state_dicts_equal, flatten_weights, run_cli, train
from toy_envs import SAVE_EACH_RANK, load_saved_ranks

import fulmen
from fulmen.compilation.executor import ExecutionMode

SPACES = fulmen.Spaces(spaces.Box(-5, 5, (1,)), spaces.Box(-1, 1, (1,)))
SMALL = fulmen.Model(hidden_sizes=(8,))
ADAPTIVE = ("algo.lr_schedule=adaptive", "algo.lr=1e-3", "compile=false")


@fulmen.traceable
class PrescribedKL(fulmen.PPO):
    def loss(self, batch):
        per_sample, metrics = super().loss(batch)
        return fulmen.Loss(per_sample, metrics | {"train/approx_kl": batch.extras["kl"]})


class RankDependentKL(fulmen.PPO):
    """The means over two ranks are 0.03, 0.01, 0.004, 0.03 and so on. Alone, rank 0 would only raise its rate."""

    def loss(self, batch):
        per_sample, metrics = super().loss(batch)
        kl = 2 * self.ranks.rank * (0.03, 0.01, 0.004)[self.clock.updates // 2 % 3] if self.clock.updates % 2 else 0.01
        return fulmen.Loss(per_sample, metrics | {"train/approx_kl": kl})


def make_batch(kl, weight=None):
    zeros, obs = torch.zeros(4), {"obs": torch.linspace(-1, 1, 4)[:, None]}
    extras = {"kl": zeros + torch.tensor(kl)}
    return fulmen.RolloutBatch(
        obs, zeros[:, None], zeros, zeros, zeros, zeros + 1, torch.zeros(4, 0), weight=weight, extras=extras
    )


def update_and_get_lrs(ppo, kl, weight=None):
    ppo.update_parameters(make_batch(kl, weight))
    return [float(group["lr"]) for group in ppo.optimizer.optimizer.param_groups]


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"compile": False}, ExecutionMode.EAGER),
        ({"compile": False, "optimizer": "Adafactor"}, ExecutionMode.EAGER),
        ({"compile": True}, ExecutionMode.TRACED),
    ],
)
def test_the_rate_follows_the_kl_of_each_minibatch(settings, mode, caplog):
    ppo = PrescribedKL(SPACES, SMALL, lr=1e-3, critic_lr=4e-3, lr_schedule="adaptive", **settings)
    lrs, critic_lrs = zip(*(update_and_get_lrs(ppo, kl) for kl in [0.03, 0.01, 0.004] * 2), strict=True)
    assert lrs == pytest.approx([1e-3 / 1.5, 1e-3 / 1.5, 1e-3] * 2)
    assert critic_lrs == pytest.approx([4 * lr for lr in lrs])
    assert ppo.context.executor.mode is mode and "without compilation" not in caplog.text

    assert [update_and_get_lrs(ppo, 0.0) for _ in range(8)][-1] == pytest.approx([1e-2, 4e-2])
    assert [update_and_get_lrs(ppo, 1.0) for _ in range(20)][-1] == pytest.approx([1e-5, 4e-5], rel=1e-5)


def test_a_step_uses_the_rate_that_its_own_minibatch_gives():
    ppo = PrescribedKL(SPACES, SMALL, lr=9e-3, lr_schedule="adaptive", optimizer="SGD", max_grad_norm=0.01)
    for expected_lr in (6e-3, 4e-3):
        weights = flatten_weights(ppo)
        ppo.update_parameters(make_batch(0.03))
        assert float((flatten_weights(ppo) - weights).norm()) == pytest.approx(0.01 * expected_lr, rel=0.02)


def test_rows_of_weight_zero_do_not_count():
    ppo = PrescribedKL(SPACES, SMALL, lr=1e-3, lr_schedule="adaptive")
    assert update_and_get_lrs(ppo, [9, 9, 0.015, 0.015], torch.tensor([0.0, 0, 2, 2])) == pytest.approx([1e-3])
    assert update_and_get_lrs(ppo, [0, 0, 0.03, 0.03], torch.tensor([0.0, 0, 2, 2])) == pytest.approx([1e-3 / 1.5])


def test_a_resume_continues_from_the_adapted_rate():
    arguments = (*ROLLOUT_SMOKE_TEST, *ADAPTIVE, "algo.critic_lr=2e-3", "algo.epochs=2", "log_every_steps=256")
    expected = train(*arguments, "total_steps=1024", run_directory="whole")
    train(*arguments)
    resumed = train("resume=run", "total_steps=1024")
    assert resumed.read_column("train/lr") == expected.read_column("train/lr")
    assert resumed.read_column("train/lr")[1] > 2e-3
    assert are_state_dicts_equal(resumed.weights, expected.weights)


def test_another_schedule_starts_from_the_initial_rate_again():
    ppo = PrescribedKL(SPACES, SMALL, lr=1e-3, lr_schedule="adaptive")
    assert update_and_get_lrs(ppo, 0.0) == pytest.approx([1.5e-3])
    ppo.lr_schedule = "constant"
    assert update_and_get_lrs(ppo, 0.0) == pytest.approx([1e-3])


def test_two_ranks_adapt_to_their_mean_kl(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    run = train(
        *(*ROLLOUT_SMOKE_TEST, *ADAPTIVE, "algo._target_=test_adaptive_lr.RankDependentKL", "total_steps=1536"),
        *("algo.epochs=1", "algo.minibatches=2", "trainer.devices=2", "log_every_steps=512", SAVE_EACH_RANK),
    )
    assert run.read_column("train/lr") == pytest.approx([1e-3 / 1.5, 1e-3 / 1.5, 1e-3], rel=1e-4)
    first, second = load_saved_ranks()
    assert are_state_dicts_equal(first["weights"], second["weights"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("algo=a2c", *ADAPTIVE), "A2C does not measure"),
        (("algo=sac", *ADAPTIVE), "SAC does not measure"),
        ((*ADAPTIVE, "algo.lr=0.1"), "outside the range"),
        ((*ADAPTIVE, "algo.epochs=1", "algo.minibatches=1"), "several updates per rollout"),
        (("algo.minibatches=2", "algo.batch_size=64"), "Set one of them to null"),
        (("algo.minibatches=513",), "more than the 512 samples"),
    ],
)
def test_contradictory_settings_are_refused(overrides, message):
    run_cli("train", *overrides).assert_usage_error(message)


@pytest.mark.parametrize(("num_envs", "memory"), [(1, "none"), (7, "none"), (7, "gru")])
def test_an_epoch_has_the_requested_number_of_minibatches(num_envs, memory):
    settings = ("buffer.rollout_length=10", f"env.num_envs={num_envs}", f"model.memory={memory}", "algo.epochs=2")
    train(*settings, "algo.minibatches=6", f"total_steps={10 * num_envs}", "eval.episodes=0", SAVE_EACH_RANK)
    assert [rank["updates"] for rank in load_saved_ranks()] == [12]

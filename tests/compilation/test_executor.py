"""Whole runs in each execution mode, compared with eager ones."""

import pytest
from harness import (
    NO_EVALUATION,
    ROLLOUT_SMOKE_TEST,
    IterationCallback,
    are_state_dicts_equal,
    assert_weights_close,
    compute_max_abs_difference,
    fit,
    run_cli,
)
from pytorch_lightning import Callback
from torch import nn

import fulmen
from fulmen.compilation.executor import ExecutionMode


def train_algorithm(algorithm_class, compile, *callbacks, env="CartPole-v1", **settings):
    experience = fulmen.Experience(env, fulmen.GAEBuffer(8), total_steps=16 * 12, num_envs=2, evaluation=NO_EVALUATION)
    algorithm = algorithm_class(experience.spaces, compile=compile, lr_schedule="linear", **settings)
    fit(algorithm, experience, *callbacks)
    return algorithm


@pytest.mark.parametrize(
    ("algorithm_class", "settings"),
    [
        (fulmen.PPO, {"epochs": 2, "batch_size": 8, "clip_schedule": "linear", "value_clip_range": 0.1}),
        (fulmen.A2C, {"env": "Pendulum-v1", "model": fulmen.Model(normalize_obs=True), "entropy_coef": 0.01}),
        (fulmen.PPO, {"epochs": 2, "batch_size": 8, "model": fulmen.Model([8], memory="lstm", memory_size=8)}),
    ],
)
def test_compiled_updates_match_eager_ones_and_repeat_exactly(algorithm_class, settings, get_fallback_warnings):
    eager, compiled, repeated = (
        train_algorithm(algorithm_class, compile, **settings) for compile in (False, True, True)
    )
    assert len(compiled.context.executor.graphs[0].variants) == 1
    assert not get_fallback_warnings()
    assert_weights_close(eager.state_dict(), compiled.state_dict(), 1e-5)
    assert are_state_dicts_equal(compiled.state_dict(), repeated.state_dict())


@pytest.mark.usefixtures("interpret_graphs")
def test_an_attribute_changed_by_a_callback_takes_effect():
    def disable_value_loss(algorithm, _):
        if algorithm.clock.updates == 6:
            algorithm.value_coef = 0.0

    callback = IterationCallback(disable_value_loss)
    eager, compiled = (train_algorithm(fulmen.A2C, compile, callback) for compile in (False, True))
    assert compiled.context.executor.mode is ExecutionMode.TRACED
    assert_weights_close(eager.state_dict(), compiled.state_dict(), 1e-5)
    assert compute_max_abs_difference(eager.state_dict(), train_algorithm(fulmen.A2C, False).state_dict()) > 1e-3


@pytest.mark.usefixtures("interpret_graphs")
@pytest.mark.parametrize("update_count", [0, 4])
def test_a_gradient_hook_runs_in_every_update(update_count):
    gradients = []

    class HookRegistration(Callback):
        def on_train_start(self, trainer, algorithm):
            self.on_train_batch_end(trainer, algorithm)

        def on_train_batch_end(self, trainer, algorithm, *_):
            if algorithm.clock.updates == update_count:
                algorithm.policy.critic.layers[0].bias.register_hook(gradients.append)

    train_algorithm(fulmen.A2C, True, HookRegistration())
    assert len(gradients) == 12 - update_count


@fulmen.traceable
class A2CWithAuxiliaryLoss(fulmen.A2C):
    def __init__(self, spaces, **settings):
        super().__init__(spaces, **settings)
        self.predictor = nn.Linear(4, 1)
        self.loss_calls = []

    def loss(self, batch):
        self.loss_calls.append(None)
        per_sample, metrics = super().loss(batch)
        error = (self.predictor(batch.obs["obs"])[:, 0] - batch.target).square()
        return fulmen.Loss(per_sample + error, metrics | {"loss/auxiliary": error})


@pytest.mark.usefixtures("interpret_graphs")
def test_a_users_traceable_algorithm_runs_as_one_graph(get_fallback_warnings):
    eager, compiled = (train_algorithm(A2CWithAuxiliaryLoss, compile) for compile in (False, True))
    assert compiled.context.executor.mode is ExecutionMode.TRACED
    assert not get_fallback_warnings()
    assert (len(eager.loss_calls), len(compiled.loss_calls)) == (12, 2)  # the first update, and the trace
    assert_weights_close(eager.state_dict(), compiled.state_dict(), 1e-5)
    assert compiled.reporter.latest["loss/auxiliary"] == pytest.approx(eager.reporter.latest["loss/auxiliary"], 1e-4)


def test_an_undeclared_subclass_is_guarded_and_sees_python_values_change(get_fallback_warnings):
    factors = {"loss": 1.0}

    class ScaledA2C(fulmen.A2C):
        def loss(self, batch):
            per_sample, metrics = super().loss(batch)
            return fulmen.Loss(per_sample * factors["loss"], metrics)

    def update_factor(algorithm, _):
        factors["loss"] = 1.0 if algorithm.clock.updates < 6 else -1.0

    def train_with_changing_factor(compile):
        factors["loss"] = 1.0
        return train_algorithm(ScaledA2C, compile, IterationCallback(update_factor))

    eager, compiled = train_with_changing_factor(False), train_with_changing_factor(True)
    assert compiled.context.executor.mode is ExecutionMode.GUARDED
    assert not get_fallback_warnings()
    assert_weights_close(eager.state_dict(), compiled.state_dict(), 1e-5)


def test_data_dependent_control_flow_runs_eagerly_with_one_warning(get_fallback_warnings):
    class BranchingA2C(fulmen.A2C):
        def loss(self, batch):
            return super().loss(batch._replace(target=-batch.target) if batch.target.sum() > 0 else batch)

    eager, compiled = (train_algorithm(BranchingA2C, compile) for compile in (False, True))
    assert are_state_dicts_equal(eager.state_dict(), compiled.state_dict())
    assert len(set(get_fallback_warnings())) == 1


def test_a_run_without_a_cpp_compiler_is_eager_with_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (line,) = run_cli("train", *ROLLOUT_SMOKE_TEST, "compile=true").assert_success().stderr.splitlines()
    assert "no C++ compiler" in line


def test_mixed_precision_uses_the_weights_of_each_update():
    losses = []
    for precision in ("32-true", "bf16-mixed"):
        experience = fulmen.Experience("CartPole-v1", fulmen.GAEBuffer(8), total_steps=64, evaluation=NO_EVALUATION)
        fit(algorithm := fulmen.PPO(experience.spaces, epochs=30, lr=3e-3), experience, precision=precision)
        losses.append(algorithm.reporter.latest["loss/value"])
    assert losses[0] != losses[1]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)

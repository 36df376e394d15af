"""The keys of a config section are the parameters of its class's constructor."""

import inspect

import pytest
import yaml
from harness import ROLLOUT_SMOKE_TEST, run_cli, train

import fulmen
from fulmen.config.groups import list_options
from fulmen.config.keys import ALGORITHM_KEYS
from fulmen.import_paths import import_object

SMALL = (*ROLLOUT_SMOKE_TEST, "total_steps=64", "env.num_envs=2", "algo.epochs=1", "eval.episodes=0", "compile=false")


class HalvesHorizon(fulmen.PPO):
    def __init__(self, spaces, model=None, *, horizon=64, **settings):
        super().__init__(spaces, model, **settings)
        self.horizon = horizon // 2

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["horizon"] = self.horizon


@pytest.mark.parametrize("name", list_options("algo"))
def test_the_keys_equal_the_signature_and_the_saved_values_equal_the_arguments(name, monkeypatch):
    """A constructor of Fulmen's that stored a transformed argument would corrupt `config.yaml`."""
    arguments = {}
    original_new = fulmen.Algorithm.__new__

    def record_arguments(cls, *args, **kwargs):
        arguments.update(kwargs)
        return original_new(cls, *args, **kwargs)

    monkeypatch.setattr(fulmen.Algorithm, "__new__", record_arguments)
    result = run_cli("train", f"algo={name}", "preset=none", "--cfg", "job").assert_success()
    settings = yaml.safe_load(result.stdout)["algo"]
    parameters = inspect.signature(import_object(settings.pop("_target_"))).parameters
    assert settings.keys() == parameters.keys() - {"spaces", "model", *ALGORITHM_KEYS}
    expected = {key: arguments[key] for key in settings if isinstance(arguments[key], int | float | str)}
    assert "lr" in expected and settings | expected == settings


def test_critic_lr_and_layer_norm_reach_the_optimizer_and_the_policy():
    run = train(*SMALL, "algo.lr=1e-4", "algo.critic_lr=1e-2", "model.layer_norm=true")
    groups = run.read_checkpoint()["optimizer_states"][0]["param_groups"]
    assert sorted(float(group["lr"]) for group in groups) == pytest.approx([1e-4, 1e-2])
    assert any("LayerNorm" in type(module).__name__ for module in fulmen.load_policy("run").modules())


def test_a_users_class_adds_its_own_keys_and_gets_the_same_arguments_on_a_resume(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    target = "algo._target_=test_settings.HalvesHorizon"
    run_cli("train", target, "algo.horizn=8").assert_usage_error("Did you mean algo.horizon?")
    run = train(*SMALL, target, "algo.horizon=8", "algo.clip_range=0.1")
    run_cli("train", "resume=run", "total_steps=128").assert_success()
    assert (run.config["algo"]["horizon"], run.config["algo"]["clip_range"], run.read_checkpoint()["horizon"]) == (
        8,
        0.1,
        4,
    )


@pytest.mark.parametrize("section", ["algo", "buffer", "collector", "logger"])
def test_a_target_that_is_not_a_class_is_refused(section):
    run_cli("train", f"{section}._target_=os.getcwd").assert_usage_error(f"{section}._target_=os.getcwd", "a class")

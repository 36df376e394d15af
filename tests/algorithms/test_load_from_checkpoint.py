import functools
import inspect
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import NO_EVALUATION, ROOT, Run, are_state_dicts_equal, fit, get_smoke_test_overrides, train

import fulmen

RELEASED_DIRECTORY = ROOT / "tests" / "released" / "format-1"
RELEASED_RUN_NAMES = ["a2c-lstm", "dqn", "ppo", "r2d2", "rainbow", "sac", "td3-two-ranks"]
USER_MODULE = """
import torch

class Encoder(torch.nn.Flatten): ...
class Optimizer(torch.optim.SGD): ...
"""


class LabelledPPO(fulmen.PPO):
    """Transforms one argument, and takes no `model`."""

    def __init__(self, spaces, width, label=None, **settings):
        super().__init__(spaces, fulmen.Model(hidden_sizes=[2 * width]), epochs=1, **settings)
        self.label = label


def train_and_save(algorithm_class, *args, env="CartPole-v1", buffer=None, **settings):
    """Train for a few steps, and save `model.ckpt` with a stock Trainer, which adds no config."""
    buffer = fulmen.GAEBuffer(4) if buffer is None else buffer
    experience = fulmen.Experience(env, buffer, num_envs=1, total_steps=24, evaluation=NO_EVALUATION)
    algorithm = algorithm_class(experience.spaces, *args, **settings)
    fit(algorithm, experience).save_checkpoint("model.ckpt")
    return algorithm


def forget_trusted_runs():
    shutil.rmtree(Path.home() / ".local" / "share" / "fulmen" / "trusted")


@pytest.fixture
def user_module(monkeypatch):
    Path("user_networks.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("user_networks")
    sys.modules.pop("user_networks", None)


REPLAY_SETTINGS = {"warmup_steps": 16, "batch_size": 4, "train_every_steps": 4}


@pytest.mark.parametrize(
    ("algorithm_class", "make_buffer", "settings"),
    [
        (fulmen.PPO, functools.partial(fulmen.GAEBuffer, 8), {"epochs": 1, "clip_range": 0.3}),
        (fulmen.A2C, functools.partial(fulmen.GAEBuffer, 8), {"normalize_rewards": False}),
        (fulmen.IMPALA, functools.partial(fulmen.VTraceBuffer, 8), {"entropy_coef": 0.5}),
        (fulmen.DQN, functools.partial(fulmen.ReplayBuffer, 64), REPLAY_SETTINGS | {"dueling": True}),
        (fulmen.Rainbow, functools.partial(fulmen.PrioritizedBuffer, 64), REPLAY_SETTINGS | {"atoms": 5}),
        (fulmen.ApeX, functools.partial(fulmen.PrioritizedBuffer, 64), REPLAY_SETTINGS | {"dueling": False}),
        (fulmen.R2D2, functools.partial(fulmen.TrajectoryBuffer, 400), REPLAY_SETTINGS | {"batch_size": 16}),
        (fulmen.SAC, functools.partial(fulmen.ReplayBuffer, 64), REPLAY_SETTINGS | {"temperature": 0.3}),
        (fulmen.TD3, functools.partial(fulmen.ReplayBuffer, 64), REPLAY_SETTINGS | {"num_critics": 3}),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_python_run_loads_with_its_settings_and_all_weights(algorithm_class, make_buffer, settings):
    env = "Pendulum-v1" if algorithm_class in (fulmen.SAC, fulmen.TD3) else "CartPole-v1"
    model = fulmen.Model(hidden_sizes=(5,), layer_norm=True)
    trained = train_and_save(algorithm_class, model, env=env, buffer=make_buffer(), gamma=0.9, **settings)
    rng_state = torch.get_rng_state()
    loaded = algorithm_class.load_from_checkpoint("model.ckpt")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert are_state_dicts_equal(loaded.state_dict(), trained.state_dict())
    assert loaded.model == trained.model and loaded.gamma == 0.9
    assert {name: loaded.constructor_arguments[name] for name in settings} == settings


def test_command_line_run_loads_from_its_directory_with_overrides():
    run = train(*get_smoke_test_overrides("a2c"), "total_steps=256", "algo.gamma=0.9", "algo.optimizer.eps=0.5")
    loaded = fulmen.A2C.load_from_checkpoint(run.directory, lr=0.25)
    assert are_state_dicts_equal(loaded.state_dict(), run.weights)
    assert (loaded.gamma, loaded.lr) == (0.9, 0.25)
    optimizer = loaded.constructor_arguments["optimizer"]
    assert (optimizer.func, optimizer.keywords) == (torch.optim.RMSprop, {"eps": 0.5})
    with pytest.raises(fulmen.UsageError, match=r"Call A2C\.load_from_checkpoint"):
        fulmen.PPO.load_from_checkpoint(run.directory)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("name", RELEASED_RUN_NAMES)
def test_format_1_checkpoint_loads(name, has_config, caplog):
    """A format 1 run from Python has no config."""
    run = Run(RELEASED_DIRECTORY / name)
    checkpoint = run.read_checkpoint()
    if not has_config:
        del checkpoint["fulmen"]["config"]
    torch.save(checkpoint, "model.ckpt")
    algorithm_class = getattr(fulmen, checkpoint["fulmen"]["algorithm"])
    loaded = algorithm_class.load_from_checkpoint("model.ckpt")
    weights = loaded.state_dict()
    assert all(torch.equal(weights[key], expected) for key, expected in checkpoint["state_dict"].items())
    default_batch_size = inspect.signature(algorithm_class).parameters["batch_size"].default
    assert loaded.batch_size == (run.config["algo"]["batch_size"] if has_config else default_batch_size)
    assert ("get their defaults" in caplog.text) != has_config


def test_format_1_critic_count_is_inferred_from_the_weights():
    trained = train_and_save(fulmen.TD3, env="Pendulum-v1", buffer=fulmen.ReplayBuffer(64), num_critics=3)
    checkpoint = torch.load("model.ckpt")
    del checkpoint["fulmen"]["arguments"]
    torch.save(checkpoint, "model.ckpt")
    assert are_state_dicts_equal(fulmen.TD3.load_from_checkpoint("model.ckpt").state_dict(), trained.state_dict())


def test_subclass_gets_the_arguments_that_its_constructor_was_given():
    trained = train_and_save(LabelledPPO, 3, label={"sizes": (1, 2)})
    loaded = LabelledPPO.load_from_checkpoint("model.ckpt")
    assert are_state_dicts_equal(loaded.state_dict(), trained.state_dict()) and loaded.label == {"sizes": (1, 2)}


@pytest.mark.parametrize("label", [lambda: None, {"__callable__": "os.getcwd", "keywords": {}}], ids=["lambda", "tag"])
def test_argument_that_cannot_be_saved_is_requested(label):
    train_and_save(LabelledPPO, 3, label=label)
    with pytest.raises(fulmen.UsageError, match=r"load_from_checkpoint\(path, label=\.\.\.\)"):
        LabelledPPO.load_from_checkpoint("model.ckpt")
    assert LabelledPPO.load_from_checkpoint("model.ckpt", label=label).label is label


@pytest.mark.parametrize("argument", ["model", "optimizer"])
def test_another_users_code_is_imported_only_with_trust(user_module, argument):
    arguments = {"model": fulmen.Model(encoder=user_module.Encoder), "optimizer": user_module.Optimizer}
    trained = train_and_save(fulmen.A2C, **{argument: arguments[argument]})
    assert fulmen.A2C.load_from_checkpoint("model.ckpt").constructor_arguments[argument] == arguments[argument]

    forget_trusted_runs()
    del sys.modules["user_networks"]
    with pytest.raises(fulmen.UsageError, match=r"user_networks.*trust=True"):
        fulmen.A2C.load_from_checkpoint("model.ckpt")
    assert "user_networks" not in sys.modules
    loaded = fulmen.A2C.load_from_checkpoint("model.ckpt", trust=True)
    assert are_state_dicts_equal(loaded.state_dict(), trained.state_dict())


@pytest.mark.parametrize("argument", ["encoder", "optimizer"])
def test_format_1_code_needs_trust(argument):
    checkpoint = Run(RELEASED_DIRECTORY / "ppo").read_checkpoint()
    saved = checkpoint["fulmen"]
    section = saved["policy"]["model"] if argument == "encoder" else saved["config"]["algo"]
    section[argument] = {"_target_": "user_networks.Class"}
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(fulmen.UsageError, match=r"user_networks.*trust=True"):
        fulmen.PPO.load_from_checkpoint("model.ckpt")


def test_pickled_call_is_not_executed():
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("created",)

    checkpoint = Run(RELEASED_DIRECTORY / "ppo").read_checkpoint() | {"extra": DirectoryCreator()}
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(fulmen.UsageError, match="not a Fulmen checkpoint"):
        fulmen.PPO.load_from_checkpoint("model.ckpt")
    assert not Path("created").exists()


def test_secret_is_saved_as_a_reference_that_needs_trust(monkeypatch):
    monkeypatch.setenv("LABEL_TOKEN", "placeholder-value")
    train_and_save(LabelledPPO, 3, label="placeholder-value")
    assert b"placeholder-value" not in Path("model.ckpt").read_bytes()
    assert LabelledPPO.load_from_checkpoint("model.ckpt").label == "placeholder-value"
    forget_trusted_runs()
    with pytest.raises(fulmen.UsageError, match=r"LABEL_TOKEN.*trust=True"):
        LabelledPPO.load_from_checkpoint("model.ckpt")

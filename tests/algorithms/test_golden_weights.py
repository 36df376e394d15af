"""Each algorithm changes its weights as it did at commit d18490a, within rounding.

The files in `golden_weights/` were recorded by running this file as a script with that commit's `fulmen` installed
(Python 3.14, x86-64, one thread, `compile=False`). Record them again only for an intended change of an update or of a
random stream. For each parameter, a file holds the initial value, and then the change in each of `SCENARIOS`.

Adam's first step is the gradient's sign and is independent of its scale, so two of the scenarios use plain SGD.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

import fulmen

DATA_DIRECTORY = Path(__file__).with_name("golden_weights")
RELATIVE_TOLERANCE = 1e-3
NUM_ENVS = 2
ROLLOUT_LENGTH = 16
WARMUP_STEPS = 46
FIRST_UPDATE_STEP = 48
TRAIN_EVERY_STEPS = 4
MAX_EPISODE_STEPS = 14  # CartPole's random episodes then end in both terminations and truncations


@dataclasses.dataclass(frozen=True)
class Scenario:
    name: str
    is_single_update: bool
    settings: dict


SCENARIOS = [
    Scenario("first SGD update", True, {"optimizer": torch.optim.SGD, "lr": 0.1}),
    Scenario("several SGD updates", False, {"optimizer": torch.optim.SGD, "lr": 0.1}),
    Scenario("several updates with the default optimizer", False, {"lr": 0.01}),
]


@dataclasses.dataclass(frozen=True)
class Case:
    """`multi_update_settings` apply only to the scenarios with several updates."""

    algorithm_class: type
    env_id: str
    make_buffer: Callable
    settings: dict = dataclasses.field(default_factory=dict)
    multi_update_settings: dict = dataclasses.field(default_factory=dict)
    model_settings: dict = dataclasses.field(default_factory=dict)


def make_ppo_case(env_id, settings, model_settings):
    """The narrow `clip_range` clips some of the probability ratios from the second update on."""
    settings = {"epochs": 1, "clip_range": 0.02, "entropy_coef": 0.05} | settings
    make_buffer = functools.partial(fulmen.GAEBuffer, ROLLOUT_LENGTH)
    return Case(fulmen.PPO, env_id, make_buffer, settings, {"epochs": 2, "batch_size": 16}, model_settings)


def make_replay_case(algorithm_class, env_id, make_buffer, model_settings=None, **settings):
    settings |= {"batch_size": 16, "warmup_steps": WARMUP_STEPS, "train_every_steps": TRAIN_EVERY_STEPS}
    return Case(algorithm_class, env_id, make_buffer, settings, model_settings=model_settings or {})


make_uniform_replay = functools.partial(fulmen.ReplayBuffer, 200)
make_prioritized_replay = functools.partial(fulmen.PrioritizedBuffer, 200, n_step=3)
make_sequence_replay = functools.partial(
    fulmen.TrajectoryBuffer, 400, block_length=8, sequence_length=4, burn_in=2, n_step=2
)
# Updates run at steps 48, 52, ..., 76, and the target network is updated at step 64.
TARGET_SETTINGS = {"target_every_steps": 64}
LSTM_SETTINGS = {"memory": "lstm", "memory_size": 4}
CASES = {
    "ppo_discrete": make_ppo_case("CartPole-v1", {}, {}),
    "ppo_box": make_ppo_case("Pendulum-v1", {"value_clip_range": 0.05, "lr_schedule": "linear"}, {}),
    "ppo_lstm": make_ppo_case("CartPole-v1", {"sequence_length": 4}, LSTM_SETTINGS),
    "a2c": Case(fulmen.A2C, "CartPole-v1", functools.partial(fulmen.ReturnsBuffer, ROLLOUT_LENGTH)),
    "impala": Case(fulmen.IMPALA, "CartPole-v1", functools.partial(fulmen.VTraceBuffer, ROLLOUT_LENGTH)),
    "dqn": make_replay_case(fulmen.DQN, "CartPole-v1", make_uniform_replay, **TARGET_SETTINGS),
    "rainbow": make_replay_case(fulmen.Rainbow, "CartPole-v1", make_prioritized_replay, atoms=7, **TARGET_SETTINGS),
    "apex": make_replay_case(fulmen.ApeX, "CartPole-v1", make_prioritized_replay, tau=0.5, **TARGET_SETTINGS),
    "r2d2": make_replay_case(fulmen.R2D2, "CartPole-v1", make_sequence_replay, LSTM_SETTINGS, **TARGET_SETTINGS),
    "sac": make_replay_case(fulmen.SAC, "Pendulum-v1", make_uniform_replay, tau=0.2, initial_temperature=0.5),
    "td3": make_replay_case(fulmen.TD3, "Pendulum-v1", make_prioritized_replay, tau=0.2),
}


def copy_parameters(algorithm):
    """Target networks are included."""
    return {name: parameter.detach().numpy().copy() for name, parameter in algorithm.named_parameters()}


def compute_total_steps(case, scenario):
    if "warmup_steps" in case.settings:
        return FIRST_UPDATE_STEP + (0 if scenario.is_single_update else 7 * TRAIN_EVERY_STEPS)
    return NUM_ENVS * ROLLOUT_LENGTH * (1 if scenario.is_single_update else 3)


def run_scenario(case, scenario):
    """Return the initial parameters and their changes, by name."""
    experience = fulmen.Experience(
        functools.partial(gym.make, case.env_id, max_episode_steps=MAX_EPISODE_STEPS),
        case.make_buffer(),
        total_steps=compute_total_steps(case, scenario),
        evaluation=fulmen.Evaluation(episodes=0),
        num_envs=NUM_ENVS,
    )
    model = fulmen.Model(hidden_sizes=(8,), **case.model_settings)
    settings = case.settings | scenario.settings | ({} if scenario.is_single_update else case.multi_update_settings)
    algorithm = case.algorithm_class(experience.spaces, model, seed=1, compile=False, threads=1, **settings)
    initial = copy_parameters(algorithm)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=-1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(algorithm, experience)
    assert (algorithm.clock.updates == 1) == scenario.is_single_update
    return initial, {name: final - initial[name] for name, final in copy_parameters(algorithm).items()}


def compute_tolerance(initial, expected_change):
    """A bound on the error's norm. The second term covers the float32 rounding of the parameter itself."""
    return RELATIVE_TOLERANCE * np.linalg.norm(expected_change) + 1e-6 * max(np.linalg.norm(initial), 1)


@pytest.mark.parametrize("case_name", CASES)
def test_parameter_changes_match_recorded_values(case_name):
    with np.load(DATA_DIRECTORY / f"{case_name}.npz") as archive:
        recorded = dict(archive)
    for index, scenario in enumerate(SCENARIOS, start=1):
        initial, changes = run_scenario(CASES[case_name], scenario)
        assert changes.keys() == recorded.keys()
        for name, values in recorded.items():
            np.testing.assert_allclose(initial[name], values[0], atol=1e-5, err_msg=f"initial value of {name}")
            error = np.linalg.norm(changes[name] - values[index])
            assert error <= compute_tolerance(values[0], values[index]), f"{name} after the {scenario.name}"


def record_golden_weights():
    DATA_DIRECTORY.mkdir(exist_ok=True)
    for case_name, case in CASES.items():
        initials, changes = zip(*(run_scenario(case, scenario) for scenario in SCENARIOS), strict=True)
        arrays = {name: np.stack([value, *(change[name] for change in changes)]) for name, value in initials[0].items()}
        np.savez_compressed(DATA_DIRECTORY / f"{case_name}.npz", **arrays)


if __name__ == "__main__":
    record_golden_weights()

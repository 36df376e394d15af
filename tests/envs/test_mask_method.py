import gymnasium as gym
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from harness import fit
from toy_envs import Counter

import fulmen
from fulmen.runtime.migrations import migrate_config


class MaskedByMethod(Counter):
    """Allows one random action of four."""

    def __init__(self, ending="terminated"):
        super().__init__(3, ending)
        self.action_space = spaces.Discrete(4)

    def get_observation(self):
        self.allowed_action = int(self.np_random.integers(4))
        return super().get_observation()

    def action_masks(self):
        return [action == self.allowed_action for action in range(4)]

    def step(self, action):
        assert action == self.allowed_action, "the action is masked"
        return super().step(action)


def fit_with_evaluation(source, **settings):
    evaluation = fulmen.Evaluation(4, every_steps=0, deterministic=False, env=MaskedByMethod)
    experience = fulmen.Experience(
        source, fulmen.GAEBuffer(16), total_steps=32, num_envs=2, evaluation=evaluation, **settings
    )
    fit(algorithm := fulmen.PPO(experience.spaces, epochs=1), experience)
    assert experience.spaces.mask_in_info and algorithm.reporter.latest["eval/return"] == 3


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_the_method_is_found_under_wrappers(vectorization):
    fit_with_evaluation(lambda: gym.wrappers.TimeLimit(MaskedByMethod(), 2), vectorization=vectorization)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_method_is_found_in_a_vector_env(mode):
    fit_with_evaluation(gym.vector.SyncVectorEnv([MaskedByMethod] * 2, autoreset_mode=mode))


def test_a_run_saved_without_the_mask_keeps_its_spaces():
    settings = migrate_config({"env": {}})["env"]
    assert fulmen.Experience(MaskedByMethod, fulmen.GAEBuffer(), **settings).spaces.masks is None
    with pytest.raises(fulmen.UsageError, match=r"env\.mask_method=legal_moves"):
        fulmen.Experience(MaskedByMethod, fulmen.GAEBuffer(), mask_method="legal_moves")

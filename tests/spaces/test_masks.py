import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, fit, get_smoke_test_overrides, run_cli
from toy_envs import Counter, Masked

import fulmen
from fulmen.nn.distributions import DistributionHead

MIXED_ACTION_SPACE = spaces.Dict(a=spaces.Box(-1, 1, (1,)), b=spaces.MultiDiscrete([2, 3]), c=spaces.MultiBinary(2))
MIXED_SPACES = fulmen.Spaces(spaces.Box(0, 1), MIXED_ACTION_SPACE, mask_in_info=True)
FLAT_MASK = [1, 0, 0, 1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize("mask_location", ["info", "obs"])
@pytest.mark.parametrize("algo", ["ppo", "a2c", "dqn", "rainbow"])
def test_masked_actions_are_never_taken(algo, mask_location):
    arguments = (
        *get_smoke_test_overrides(algo),
        "env=toy_envs:Masked-v0",
        f"env.kwargs.mask_location={mask_location}",
        "run_dir=run",
    )
    assert f"using action_mask from the {mask_location}" in run_cli("train", *arguments).assert_success().stdout
    policy, env = fulmen.load_policy("run"), Masked(mask_location)
    for seed in range(20):
        obs, info = env.reset(seed=seed)
        env.step(policy.act(obs, action_mask=info.get("action_mask"), deterministic=seed % 2)[0])
    if mask_location == "info":
        with pytest.raises(fulmen.UsageError, match="Pass action_mask"):
            policy.act(obs)


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_masks_are_read_from_a_vector_env_object(mode):
    vector_env = gym.vector.SyncVectorEnv([Masked] * 2, autoreset_mode=mode)
    experience = fulmen.Experience(vector_env, fulmen.GAEBuffer(20), total_steps=1, evaluation=NO_EVALUATION)
    fit(ppo := fulmen.PPO(experience.spaces), experience)
    assert ppo.reporter.latest["episode/return"] == 4


def test_a_stacked_observation_uses_its_newest_mask():
    run_cli(
        "train",
        *get_smoke_test_overrides("ppo"),
        "env=toy_envs:Masked-v0",
        "env.kwargs.mask_location=obs",
        "env.frame_stack=3",
    ).assert_success()


def test_mask_that_allows_no_action_is_refused():
    run_cli(
        "train", *get_smoke_test_overrides("ppo"), "env=toy_envs:Masked-v0", "env.kwargs.empty_mask_step=2"
    ).assert_usage_error("allows no action")


def test_mask_from_step_but_not_from_reset_is_refused():
    class StepOnlyMaskEnv(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [1, 0]}

    experience = fulmen.Experience(StepOnlyMaskEnv, fulmen.GAEBuffer())
    with pytest.raises(fulmen.UsageError, match="its reset does not"):
        fit(fulmen.PPO(experience.spaces), experience)


@pytest.mark.parametrize(
    "mask",
    [
        FLAT_MASK,
        {"a": None, "b": (np.array([1, 0]), np.array([0, 1, 1])), "c": np.array([1, 2])},
        {"b": FLAT_MASK[:5], "c": FLAT_MASK[5:]},
    ],
)
def test_flat_and_gymnasium_masks_give_the_same_row(mask):
    assert MIXED_SPACES.masks.read_mask(mask, final=False).tolist() == FLAT_MASK


def test_probabilities_and_entropy_cover_the_allowed_actions_only():
    outputs = torch.zeros(2000, 10, requires_grad=True)
    distribution = DistributionHead(MIXED_SPACES, 0.0)(outputs, torch.tensor([FLAT_MASK], dtype=torch.bool))
    actions = distribution.sample().detach()
    assert [set(column.tolist()) for column in actions.T[:4]] == [{0}, {1, 2}, {1}, {0, 1}]
    log_prob, entropy = distribution.assess(actions)
    normal = torch.distributions.Normal(0.0, 1.0)
    torch.testing.assert_close(log_prob, normal.log_prob(actions[:, 4]) - math.log(4))
    assert entropy[0].item() == pytest.approx(math.log(4) + normal.entropy().item())
    gradient = torch.autograd.grad((log_prob + entropy).sum(), outputs)[0]
    assert gradient.isfinite().all() and not gradient[:, [1, 2, 5]].any()

"""Each size here is beyond any address space, so a missing check fails in the allocator and fills no memory."""

import pytest
from gymnasium import spaces
from harness import run_cli

import fulmen
from fulmen.algorithms import footprint


@pytest.mark.parametrize(
    "overrides",
    [
        "buffer.rollout_length=1e15",
        "env.num_envs=1e15",
        "env.frame_stack=1e15",
        "algo=dqn env.num_envs=1e15",
        "model.hidden_sizes=[1000000000000000]",
        "algo=sac model.hidden_sizes=[1000000000000000]",
        "model.memory=lstm model.memory_size=1e15",
        "algo=rainbow algo.atoms=1e15",
        "algo=dqn algo.batch_size=1e15",
        "algo=r2d2 algo.batch_size=1e15",
    ],
)
def test_a_size_that_cannot_fit_is_refused_by_key(overrides):
    *_, last = overrides.split()
    run_cli("train", *overrides.split()).assert_usage_error(last.partition("=")[0], "GB")


def test_weights_that_fit_only_without_optimizer_state_are_refused(monkeypatch):
    monkeypatch.setattr(footprint, "get_usable_bytes", lambda: 3 * 4 * 1000**2)
    agent_spaces = fulmen.Spaces(spaces.Box(0, 1), spaces.Discrete(2))
    with pytest.raises(fulmen.UsageError, match=r"model\.hidden_sizes=\[1000, 1000\]"):
        fulmen.DQN(agent_spaces, fulmen.Model(hidden_sizes=(1000, 1000)))

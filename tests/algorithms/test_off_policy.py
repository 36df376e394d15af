import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import (
    NO_EVALUATION,
    IterationCallback,
    are_state_dicts_equal,
    assert_weights_close,
    fit,
    get_smoke_test_overrides,
    run_cli,
    train,
)
from toy_envs import SAVE_EACH_RANK, Constant, Counter, Strict, load_saved_ranks

import fulmen
from fulmen.batches import ReplayBatch

ALGORITHM_CLASSES = {"dqn": fulmen.DQN, "rainbow": fulmen.Rainbow, "sac": fulmen.SAC, "td3": fulmen.TD3}
DISCRETE = fulmen.Spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
CONTINUOUS = fulmen.Spaces(spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,)))
SMALL = fulmen.Model(hidden_sizes=(16,))


def make_experience(env, total_steps, buffer=None, **settings):
    buffer = fulmen.ReplayBuffer(10_000) if buffer is None else buffer
    return fulmen.Experience(env, buffer, total_steps=total_steps, evaluation=NO_EVALUATION, **settings)


def make_transition(reward, discount, mask=None):
    obs = {"obs": torch.zeros(1, 1)} | ({"action_mask": torch.tensor([mask])} if mask else {})
    return ReplayBatch(obs, torch.zeros(1, 1), torch.tensor([reward]), obs, torch.tensor([discount]), None)


@pytest.mark.parametrize(
    ("double", "batch", "target"),
    [
        (False, make_transition(0.0, 0.5), 5),
        (True, make_transition(0.0, 0.5), 2.5),
        (True, make_transition(1.0, 0.0), 1),
        (False, make_transition(0.0, 0.5, [False, True]), 2.5),
        (True, make_transition(0.0, 0.5, [True, False]), 5),
    ],
)
def test_dqn_targets(double, batch, target):
    dqn = fulmen.DQN(DISCRETE, fulmen.Model(hidden_sizes=()), double=double)
    dqn.policy.network.layers.layers[0].bias.data = torch.tensor([1.0, 2.0])
    dqn.target.network.layers.layers[0].bias.data = torch.tensor([10.0, 5.0])
    assert dqn.loss(batch).metrics["train/td_error"].item() == target - 1


@pytest.mark.parametrize(("function", "expected"), [("huber", 2.5), ("mse", 9)])
def test_dqn_loss_functions(function, expected):
    dqn = fulmen.DQN(DISCRETE, fulmen.Model(hidden_sizes=()), td_loss_function=function)
    dqn.policy.network.layers.layers[0].bias.data.zero_()
    assert dqn.loss(make_transition(3.0, 0.0)).per_sample.item() == expected


def test_dueling_adds_the_value_to_the_centered_advantages_of_each_atom():
    network = fulmen.Rainbow(DISCRETE, fulmen.Model(hidden_sizes=()), atoms=2, noisy=False).policy.network
    network.layers.layers[0].bias.data = torch.tensor([10.0, 20, 1, 2, 5, 10])  # the value, then each action
    assert network({"obs": torch.zeros(1, 1)})[0].tolist() == [[[8, 16], [12, 24]]]


@pytest.mark.parametrize("algorithm_class", [fulmen.SAC, fulmen.TD3])
def test_a_terminal_rows_target_is_its_reward(algorithm_class):
    algorithm = algorithm_class(CONTINUOUS, SMALL, num_critics=3)
    for parameter in algorithm.critics.parameters():
        parameter.data.zero_()
    per_sample, metrics = algorithm.critic_loss(make_transition(1.0, 0.0))
    assert (metrics["train/td_error"].item(), per_sample.item()) == (1, 1.5)


def test_the_next_value_is_the_lowest_critics_plus_the_entropy_bonus():
    sac = fulmen.SAC(CONTINUOUS, SMALL, num_critics=3, temperature=0.5)
    for member, value in zip(sac.target_critics.network.members, [4, 2, 3], strict=True):
        member.layers[-1].weight.zero_(), member.layers[-1].bias.fill_(value)
    for parameter in sac.critics.parameters():
        parameter.data.zero_()
    obs = {"obs": torch.zeros(5, 1)}
    torch.manual_seed(0)
    action, log_prob = sac.policy.sample_action(obs)
    torch.manual_seed(0)
    batch = ReplayBatch(obs, torch.zeros(5, 1), torch.zeros(5), obs, torch.ones(5))
    torch.testing.assert_close(sac.critic_loss(batch).metrics["train/td_error"], 2 - 0.5 * log_prob)
    mean, log_std = sac.policy.actor(obs).chunk(2, dim=1)
    normal = torch.distributions.Normal(mean, log_std.exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(1), atol=1e-3, rtol=0)


def test_importance_weights_weigh_the_loss():
    class SquaredRewardDQN(fulmen.DQN):
        def loss(self, batch):
            return fulmen.Loss(batch.reward**2 + 0 * super().loss(batch).per_sample, {})

    dqn = SquaredRewardDQN(DISCRETE, normalize_rewards=False)
    obs, errors = {"obs": torch.zeros(4, 1)}, torch.tensor([1.0, 2, 3, 4])
    batch = ReplayBatch(obs, torch.zeros(4, 1), errors, obs, torch.zeros(4), 1 / errors)
    assert dqn.update_parameters(batch).metrics["loss/total"].item() == 2.5


@pytest.mark.parametrize("name", ALGORITHM_CLASSES)
def test_the_value_under_a_time_limit_is_that_of_an_endless_episode(name):
    settings = {"sac": {"temperature": 0, "tau": 0.2}, "td3": {"tau": 0.3}}.get(name, {"target_every_steps": 10})
    buffer = fulmen.PrioritizedBuffer(1000, n_step=2)
    experience = make_experience(lambda: Constant(continuous=name in ("sac", "td3")), 500, buffer)
    common = {"gamma": 0.5, "lr": 0.03, "lr_schedule": "linear", "warmup_steps": 20, "train_every_steps": 1}
    fit(algorithm := ALGORITHM_CLASSES[name](experience.spaces, SMALL, batch_size=16, **common, **settings), experience)
    assert algorithm.reporter.latest["train/q_value"] == pytest.approx(2, abs=0.05)
    assert buffer.priorities.tree.leaves[:100].max() < 0.6, "priorities should have fallen from their initial 1"


@pytest.mark.parametrize(("num_envs", "every", "per_train", "updates"), [(1, 4, 1, 25), (16, 4, 1, 25), (3, 8, 2, 26)])
def test_the_update_count_follows_the_ratio_of_updates_to_steps(num_envs, every, per_train, updates):
    experience = make_experience(Counter, 144, num_envs=num_envs)
    dqn = fulmen.DQN(experience.spaces, SMALL, warmup_steps=48, train_every_steps=every, updates_per_train=per_train)
    fit(dqn, experience)
    assert (dqn.clock.env_steps, dqn.clock.updates) == (144, updates)


def test_settings_changed_during_training_take_effect():
    def change_settings(td3, _):
        td3.gamma, td3.train_every_steps, td3.exploration_noise, td3.max_grad_norm = 0.25, 5, 0.0, 7.0

    experience = make_experience(lambda: Counter(99, continuous=True), 20, log_every_steps=10)
    fit(
        td3 := fulmen.TD3(experience.spaces, SMALL, gamma=0.5, warmup_steps=0),
        experience,
        IterationCallback(change_settings),
    )
    assert experience.buffer.table.rows["discount"][:20].tolist() == [0.5] * 10 + [0.25] * 10
    assert (td3.clock.updates, td3.actor_optimizer.max_grad_norm) == (12, 7)
    assert td3.policy.act([1], deterministic=False)[0] == td3.policy.act([1])[0]


def test_the_target_moves_by_tau_per_period():
    experience = make_experience(Counter, 8)
    dqn = fulmen.DQN(experience.spaces, SMALL, tau=0.5, target_every_steps=2, lr=0)
    for parameter in dqn.target.parameters():
        parameter.zero_()
    fit(dqn, experience)
    torch.testing.assert_close(list(dqn.target.parameters()), [15 / 16 * p for p in dqn.policy.network.parameters()])


@pytest.mark.parametrize("algorithm_class", [fulmen.SAC, fulmen.TD3])
def test_warm_up_and_policy_rows_share_their_units(algorithm_class):
    recorded = []

    class RecordingEnv(Strict):
        def step(self, action):
            recorded.append(action)
            return super().step(action)

    experience = make_experience(RecordingEnv, 300, buffer := fulmen.ReplayBuffer(300))
    fit(algorithm_class(experience.spaces, SMALL, warmup_steps=200, batch_size=8), experience)
    stored = buffer.table.rows["action"]
    np.testing.assert_allclose([0.5, 10] + stored * [0.5, 20], recorded, atol=1e-5)
    assert stored[:200].std(0) == pytest.approx([3**-0.5] * 2, abs=0.06)


@pytest.mark.parametrize("bound", ["inf", "3.4028234e38"])
@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_unbounded_actions_are_refused(algo, bound):
    result = run_cli("train", f"algo={algo}", "env=toy_envs:Strict-v0", f"env.kwargs.high=[1,{bound}]")
    result.assert_usage_error("finite bounds", "Box(", "ppo, a2c", "give the env's action_space finite ones")


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ("algo=dqn env=Pendulum-v1", "sac, td3"),
        ("algo=sac env=CartPole-v1", "dqn, rainbow"),
        ("algo=dqn buffer=gae", "buffer=prioritized or buffer=replay"),
        ("algo=ppo buffer=replay", "buffer=gae or buffer=returns or buffer=vtrace"),
        ("algo=sac model.memory=lstm", "no memory"),
        ("algo=rainbow algo.value_min=3", "Set both"),
        ("algo=dqn buffer.capacity=1e12", "would fit"),
    ],
)
def test_impossible_combinations_name_what_fits(overrides, phrase):
    run_cli("train", *overrides.split()).assert_usage_error(phrase)


def test_rainbows_range_follows_the_returns_unless_it_is_given():
    settings = (
        *get_smoke_test_overrides("rainbow"),
        "env=toy_envs:Counter-v0",
        "env.kwargs.rewards=[-20,0,400]",
        "algo.gamma=0.5",
    )
    support = train(*settings).weights["policy.support"]
    assert support[0] <= -20 and 400 <= support[-1] <= 800
    result = run_cli("train", *settings, "algo.value_min=-10", "algo.value_max=10").assert_success()
    assert "from -20 to 400" in result.stderr and "clipped" in result.stderr


def test_rainbow_with_everything_off_is_dqn():
    off = ("algo.categorical=false", "algo.noisy=false", "algo.dueling=false", "buffer=replay", "buffer.n_step=1")
    assert are_state_dicts_equal(
        train(*get_smoke_test_overrides("rainbow"), *off).weights,
        train(*get_smoke_test_overrides("dqn"), run_directory="dqn").weights,
    )


def test_noisy_layers_explore_and_evaluation_does_not():
    policy = fulmen.Rainbow(DISCRETE, SMALL, noise_sigma=2.0).policy
    assert len({policy.act([1], deterministic=False)[0] for _ in range(50)}) == 2
    assert len({policy.act([1])[0] for _ in range(50)}) == 1


def test_td3s_actor_learns_every_second_update():
    biases, experience = [], make_experience(lambda: Counter(continuous=True), 12, log_every_steps=1)
    td3 = fulmen.TD3(experience.spaces, SMALL, warmup_steps=0)
    fit(td3, experience, IterationCallback(lambda *_: biases.append(td3.policy.actor.layers.layers[-1].bias.item())))
    assert [a == b for a, b in itertools.pairwise(biases)] == [True, False] * 5 + [True]


@pytest.mark.parametrize("algo", ["dqn", "sac"])
def test_logging_and_evaluation_have_no_effect_on_the_weights(algo):
    settings = (
        *get_smoke_test_overrides(algo),
        "total_steps=1200",
        "model.normalize_obs=true",
        "algo.lr_schedule=linear",
        "env.num_envs=3",
    )
    frequent = train(*settings, "log_every_steps=7", "eval.every_steps=500", run_directory="frequent")
    assert are_state_dicts_equal(frequent.weights, train(*settings, "log_every_steps=1e6", "eval.episodes=0").weights)


@pytest.mark.parametrize("algo", ALGORITHM_CLASSES)
def test_compiled_updates_match_eager_ones(algo):
    settings = (*get_smoke_test_overrides(algo), "buffer=prioritized", "total_steps=120", "algo.lr_schedule=linear")
    assert run_cli("train", *settings, "compile=true", "run_dir=compiled").assert_success().stderr == ""
    compiled = torch.load("compiled/checkpoints/last.ckpt")["state_dict"]
    assert_weights_close(compiled, train(*settings, "compile=false").weights, 2e-5)
    assert fulmen.load_policy("compiled").act(np.zeros(4 if algo in ("dqn", "rainbow") else 3))[1] is None


@pytest.mark.parametrize("algo", ["rainbow", "sac"])
def test_two_ranks_hold_equal_weights_targets_and_normalisers(algo):
    env = ("env=toy_envs:Constant-v0", "env.kwargs.value=[0,10]", f"env.kwargs.continuous={algo == 'sac'}")
    train(
        *get_smoke_test_overrides(algo),
        *env,
        "model.normalize_obs=true",
        "total_steps=400",
        "trainer.devices=2",
        SAVE_EACH_RANK,
    )
    first, second = load_saved_ranks()
    assert first["weights"]["policy.normalizer.packed"][1:].tolist() == [5, 25]
    assert first["updates"] == second["updates"] == 38
    assert are_state_dicts_equal(first["weights"], second["weights"])


def test_the_default_warmup_yields_to_the_budget_and_stays_short_on_resume():
    experience = make_experience(Counter, 40)
    fit(dqn := fulmen.DQN(experience.spaces, SMALL), experience).save_checkpoint("short.ckpt")
    assert (dqn.warmup_steps, dqn.clock.updates) == (20, 6)
    fit(dqn := fulmen.DQN(experience.spaces, SMALL), make_experience(Counter, 80), ckpt_path="short.ckpt")
    assert dqn.warmup_steps == 20 and dqn.policy.epsilon < 1


@pytest.mark.parametrize(
    "overrides",
    [
        "algo=dqn env=toy_envs:Counter-v0",
        "algo=dqn algo.train_every_steps=256 algo.updates_per_train=2",
        "algo=r2d2 env=toy_envs:Counter-v0",  # a full block of each env would take 1,752 steps
    ],
)
def test_a_short_budget_learns(overrides):
    run = train(*overrides.split(), "total_steps=100", "eval.episodes=0", "compile=false")
    assert run.config["algo"]["warmup_steps"] == 50 and run.summary["updates"] > 0


def test_a_presets_warmup_yields_to_each_ranks_budget():
    overrides = ("algo=sac", "env=Hopper-v5", "total_steps=6000", "trainer.devices=2", "--cfg", "job")
    assert "warmup_steps: 1500" in run_cli("train", *overrides).assert_success().stdout


def test_an_explicit_warmup_beyond_the_budget_is_refused():
    overrides = ("algo=sac", "algo.warmup_steps=300", "total_steps=400", "trainer.devices=2", "run_dir=run")
    run_cli("train", *overrides).assert_usage_error("algo.warmup_steps=300", "200 per rank")
    assert not Path("run").exists()
    experience = make_experience(Counter, 40)
    with pytest.raises(fulmen.UsageError, match="warmup_steps=40"):
        fit(fulmen.DQN(experience.spaces, SMALL, warmup_steps=40), experience)


def test_every_metrics_row_has_the_learning_rate():
    run = train(
        *get_smoke_test_overrides("dqn"),
        "algo.lr=0.01",
        "algo.lr_schedule=linear",
        "log_every_steps=100",
        "eval.every_steps=60",
    )
    assert len(run.rows) == 5
    assert run.read_column("train/lr") == pytest.approx([0.01 * (1 - row["env_steps"] / 200) for row in run.rows])

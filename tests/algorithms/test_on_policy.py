import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import NO_EVALUATION, ROLLOUT_SMOKE_TEST, IterationCallback, fit, run_subprocess, train
from toy_envs import Constant, Counter, Drift

import fulmen
from fulmen.algorithms.minibatches import MinibatchLayout
from fulmen.batches import compute_variances


def make_experience(env, length, total_steps, **settings):
    return fulmen.Experience(
        env, fulmen.GAEBuffer(length), total_steps=total_steps, evaluation=NO_EVALUATION, **settings
    )


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("algorithm_class", [fulmen.PPO, fulmen.A2C])
def test_the_value_under_a_time_limit_is_that_of_an_endless_episode(algorithm_class, continuous):
    experience = make_experience(
        lambda: Constant(continuous=continuous), 8, 1600 if algorithm_class is fulmen.A2C else 480, num_envs=1
    )
    fit(algorithm := algorithm_class(experience.spaces, gamma=0.5, lr=3e-3, lr_schedule="linear"), experience)
    offset, scale = algorithm.reward_normalizer.transform.tolist()
    value = algorithm.policy.predict_values({"obs": torch.ones(1, 1)}, torch.zeros(1, 0)).item()
    assert offset + scale * value == pytest.approx(2, abs=0.03)


def test_the_first_ratio_is_one_while_the_normaliser_moves():
    differences = []

    class CheckingPPO(fulmen.PPO):
        def loss(self, batch):
            differences.append(
                (self.policy.evaluate(batch.obs, batch.state)[0].assess(batch.action)[0] - batch.log_prob).abs()
            )
            return super().loss(batch)

    def assert_actions_match(algorithm, rollout):
        assert rollout.steps.arrays.action.ravel() == pytest.approx(np.concatenate(expected).ravel(), abs=1e-4)
        expected.clear()

    experience, expected = make_experience(lambda: Drift(drift=0.5), 16, 96, num_envs=1), []
    algorithm = CheckingPPO(experience.spaces, fulmen.Model(normalize_obs=True, log_std_init=-12), lr=0, epochs=1)
    algorithm.policy.actor.layers[-1].weight.data.normal_()
    algorithm.policy.actor.register_forward_hook(
        lambda _, __, mean: expected.append(mean.detach().numpy()) if mean.requires_grad and not expected else None
    )
    fit(algorithm, experience, IterationCallback(assert_actions_match))
    assert torch.cat(differences).max() < 1e-5
    assert algorithm.policy.normalizer.moments.mean.min() > 20


def test_a_saved_policy_gives_equal_actions_in_a_new_process():
    experience = make_experience(lambda: Drift(offset=1000), 16, 512)
    algorithm = fulmen.PPO(experience.spaces, fulmen.Model(normalize_obs=True), lr=1e-2)
    fit(algorithm, experience).save_checkpoint("policy.ckpt")
    actions = [algorithm.policy.act([1000 + shift, 999.5])[0].item() for shift in (-1, 1)]
    assert actions[0] != actions[1]
    script = (
        "import fulmen, sys; policy = fulmen.load_policy('policy.ckpt');"
        "print([policy.act([1000 + shift, 999.5])[0].item() for shift in (-1, 1)], 'hydra' in sys.modules)"
    )
    assert run_subprocess(sys.executable, "-c", script).assert_success().stdout.strip() == f"{actions} False"


@pytest.mark.parametrize("bounds", [[], ["env.kwargs.low=[-inf,-3.4028234e38]", "env.kwargs.high=[inf,3.4028234e38]"]])
@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_the_env_never_sees_an_action_out_of_bounds(algo, bounds):
    train(*ROLLOUT_SMOKE_TEST, f"algo={algo}", "env=toy_envs:Strict-v0", "model.log_std_init=2", *bounds)
    policy = fulmen.load_policy("run")
    decoded = policy.decoder(torch.tensor([[-1.0, -1], [0, 0], [1, 1], [7, -7]]))["action"].tolist()
    assert decoded == ([[-1, -1], [0, 0], [1, 1], [7, -7]] if bounds else [[0, -10], [0.5, 10], [1, 30], [1, -10]])


def test_reward_scaling_changes_targets_and_not_reported_returns():
    targets = []

    class RecordingA2C(fulmen.A2C):
        def update_parameters(self, batch, indices=None):
            targets.append(batch.target)

    experience = make_experience(lambda: Counter(2, rewards=[100, 300]), 2, 2, num_envs=1)
    fit(algorithm := RecordingA2C(experience.spaces, gamma=0.5, normalize_rewards=True), experience)
    assert targets[0][1].item() == pytest.approx(300 / np.std([100, 350]))
    assert algorithm.reporter.latest["episode/return"] == 400


def test_schedules_reach_the_optimizer_and_the_clip_range():
    recorded = []
    experience = make_experience(Counter, 4, 16, num_envs=1)
    algorithm = fulmen.PPO(experience.spaces, lr=1e-3, lr_schedule="linear", clip_range=0.4, clip_schedule="linear")
    recorder = IterationCallback(
        lambda ppo, _: recorded.extend([float(ppo.optimizers().param_groups[0]["lr"]), float(ppo.clip_now)])
    )
    fit(algorithm, experience, recorder)
    assert recorded == pytest.approx([1e-3, 0.4, 7.5e-4, 0.3, 5e-4, 0.2, 2.5e-4, 0.1])


def test_target_kl_ends_the_updates_on_a_rollout_early():
    settings = (*ROLLOUT_SMOKE_TEST, "algo.lr=0.03", "algo.epochs=10")
    assert train(*settings, run_directory="unlimited").summary["updates"] == 40
    assert train(*settings, "algo.target_kl=1e-4").summary["updates"] == 4


def test_every_row_is_used_once_an_epoch_when_the_batch_does_not_divide_the_rollout():
    layout = MinibatchLayout(rollout_length=10, num_envs=1, sequence_length=1, batch_size=4)
    batches = [indices.flatten().tolist() for indices in layout.iterate_indices(torch.device("cpu"))]
    assert sorted(row for batch in batches for row in batch) == list(range(10))
    assert sorted(map(len, batches)) == [3, 3, 4]


def test_the_entropy_bonus_keeps_the_entropy_higher():
    settings = (*ROLLOUT_SMOKE_TEST, "total_steps=2048", "algo.lr=0.003")
    runs = [train(*settings, f"algo.entropy_coef={bonus}", run_directory=f"run-{bonus}") for bonus in (0, 5)]
    assert runs[0].read_column("train/entropy")[-1] < 0.67 < runs[1].read_column("train/entropy")[-1]


@pytest.mark.parametrize(
    ("algo", "buffer", "steps"), [("ppo", "gae", 12_000), ("ppo", "returns", 12_000), ("a2c", "gae", 24_000)]
)
def test_on_policy_algorithms_learn_cartpole(algo, buffer, steps):
    run = train(
        f"algo={algo}", f"buffer={buffer}", f"total_steps={steps}", "eval.every_steps=0", "algo.lr_schedule=constant"
    )
    assert run.summary["eval_return_mean"] > 100


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_the_value_pass_in_chunks_equals_one_pass_over_all_rows(memory, monkeypatch):
    chunk_lengths = []

    class CheckingPPO(fulmen.PPO):
        def update_parameters(self, batch, indices=None):
            hook.remove()
            distribution, value = self.policy.evaluate(batch.obs, batch.state)
            torch.testing.assert_close((batch.log_prob, batch.value), (distribution.assess(batch.action)[0], value))

    monkeypatch.setattr("fulmen.algorithms.on_policy._MAX_HOST_CHUNK_FLOATS", 7 * 256)
    experience = make_experience(Drift, 8, 1, num_envs=2)
    algorithm = CheckingPPO(experience.spaces, fulmen.Model(memory=memory, normalize_obs=False))
    hook = algorithm.policy.critic.register_forward_hook(lambda _, __, value: chunk_lengths.append(len(value)))
    fit(algorithm, experience)
    assert chunk_lengths[:3] == [7, 7, 2]


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_valuing_every_next_observation_equals_valuing_only_the_truncated_ones(memory):
    truncation_counts = []

    class CheckingPPO(fulmen.PPO):
        def update_from_rollout(self, rollout):
            steps = rollout.steps
            truncation_counts.append(int(steps.truncated.sum()))
            actual = self._evaluate_steps(steps.obs, steps.state, steps.action, steps.next_obs, steps.next_state)
            torch.testing.assert_close(actual, self.evaluate_rollout(rollout))

    experience = make_experience("Pendulum-v1", 8, 1, num_envs=2, kwargs={"max_episode_steps": 3})
    fit(CheckingPPO(experience.spaces, fulmen.Model(memory=memory, normalize_obs=False)), experience)
    assert truncation_counts == [4]


def test_a_variance_leaves_out_the_values_without_weight():
    values, weight = torch.tensor([[1.0, 50.0, 5.0]]), torch.tensor([1.5, 0.0, 1.5])
    assert compute_variances(values, weight) == compute_variances(values[:, ::2], None) == 4


def test_the_logits_of_many_actions_are_not_computed_for_a_whole_rollout_at_once():
    class ManyActions(Counter):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(50_000)

    row_counts, experience = [], make_experience(ManyActions, 64, 1, num_envs=8)
    algorithm = fulmen.PPO(experience.spaces, fulmen.Model(hidden_sizes=(2,)), epochs=1)
    algorithm.policy.actor.register_forward_hook(lambda _, __, logits: row_counts.append(len(logits)))
    fit(algorithm, experience)
    assert max(row_counts) < 256


def test_a2c_with_memory_learns_to_recall_a_cue_by_default():
    env = ("env=toy_envs:Cue-v0", "env.kwargs.length=7")
    run = train("algo=a2c", "model.memory=gru", *env, "total_steps=30000", "eval.every_steps=0", "compile=false")
    assert run.summary["eval_return_mean"] == 1

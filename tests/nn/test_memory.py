import itertools

import pytest
import torch
from harness import NO_EVALUATION, ROLLOUT_SMOKE_TEST, IterationCallback, are_state_dicts_equal, fit, run_cli, train
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import SAVE_EACH_RANK, Counter, load_saved_ranks

import fulmen
from fulmen.nn.memory import Memory


@given(st.sampled_from(["lstm", "gru"]), st.integers(2, 6), st.integers(0, 99))
def test_sequences_match_a_loop_of_cells_in_outputs_and_gradients(kind, length, seed):
    torch.manual_seed(seed)
    memory, x, restarts = Memory(kind, 3, 4), torch.randn(length, 2, 3), torch.rand(length, 2) < 0.4
    state = initial_state = torch.randn(2, memory.state_size)
    loop_outputs = []
    for t in range(length):
        output, state = memory(x[t], state * ~restarts[t, :, None])
        loop_outputs.append(output)
    results = []
    for outputs in (torch.cat(loop_outputs), memory(x.flatten(0, 1), initial_state, restarts.flatten())[0]):
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), list(memory.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_state_resets_at_episode_starts_carries_across_rollouts_and_bootstraps(kind):
    nonzero_states, replayed_logits, targets, lengths = [], [], [], itertools.cycle([5, 3])

    class NonLearningPPO(fulmen.PPO):
        def update_parameters(self, samples, indices=None):
            batch = samples.select_rows(indices)
            distribution, value = self.policy.evaluate(batch.obs, batch.state, batch.restarts)
            torch.testing.assert_close((distribution.assess(batch.action)[0], value), (batch.log_prob, batch.value))
            replayed_logits.append((batch.obs["obs"][:, 0].long(), distribution.logits[:, 0]))
            targets.extend(zip(batch.obs["obs"].view(4, 2)[:, 0].tolist(), batch.target.view(4, 2)[:, 0], strict=True))

    buffer = fulmen.GAEBuffer(4, gae_lambda=0)
    data = fulmen.Experience(
        lambda: Counter(next(lengths), "truncated"), buffer, total_steps=48, num_envs=2, evaluation=NO_EVALUATION
    )
    ppo = NonLearningPPO(
        data.spaces, fulmen.Model(memory=kind, normalize_obs=False), gamma=0.5, normalize_rewards=False, epochs=1
    )
    ppo.policy.actor.layers[-1].weight.data.normal_()
    fit(ppo, data, IterationCallback(lambda _, rollout: nonzero_states.append(rollout.steps.state.any(2).tolist())))

    # The expected outputs at each step t are those of a single episode from a zero state.
    distribution, values = ppo.policy.evaluate(
        {"obs": torch.arange(5.0)[:, None]}, torch.zeros(1, ppo.policy.state_size)
    )
    for t, logits in replayed_logits:
        torch.testing.assert_close(logits, distribution.logits[t, 0])
    for t, target in targets:
        torch.testing.assert_close(target, 1 + 0.5 * values[int(t) + 1])
    assert nonzero_states[1] == [[True, True], [True, False], [False, True], [True, True]]


def test_a_sequence_length_that_does_not_divide_the_rollout_is_rejected():
    run_cli("train", *ROLLOUT_SMOKE_TEST, "model.memory=gru", "algo.sequence_length=5").assert_usage_error(
        "must divide", "1, 2, 4, 8, 16, 32"
    )


RECALL = ("env=toy_envs:Recall-v0", "total_steps=6144", "buffer.rollout_length=24", "algo.epochs=4", "algo.lr=2e-3")
RECALL += ("algo.gamma=0.5", "algo.entropy_coef=0.01", "algo.batch_size=48", "eval.episodes=60", "eval.every_steps=0")


def test_image_vector_masks_memory_and_a_time_limit_combine_on_two_ranks():
    run = train(*RECALL, "model.memory=lstm", "trainer.devices=2", SAVE_EACH_RANK)
    assert run.summary["eval_return_mean"] == pytest.approx(1.3)
    assert are_state_dicts_equal(*(rank["weights"] for rank in load_saved_ranks()))
    assert train(*RECALL, run_directory="no_memory").summary["eval_return_mean"] < 1.0

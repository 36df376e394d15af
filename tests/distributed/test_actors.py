"""Training with actors on a private Ray cluster, which the tests of this file share."""

import contextlib
import functools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import NO_EVALUATION, IterationCallback, Run, fit, get_smoke_test_overrides, run_cli, train
from toy_envs import Constant, Counter, Levels, format_signal_override

import fulmen
from fulmen.distributed.cluster import connect_to_cluster
from fulmen.errors import FulmenError, UsageError
from fulmen.nn.q_policy import compute_initial_priorities

SMALL = fulmen.Model(hidden_sizes=(16,))
ONE_ACTOR = "collector.actors=1"


@pytest.fixture(scope="module")
def start_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module", autouse=True)
def ray(start_directory):
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(start_directory):
            stack.enter_context(connect_to_cluster(None))
        yield sys.modules["ray"]


def make_experience(env, buffer, total_steps, **collector):
    collector = fulmen.RayCollector(**{"actors": 1, "send_every_steps": 20} | collector)
    return fulmen.Experience(env, buffer, total_steps=total_steps, evaluation=NO_EVALUATION, collector=collector)


def call_on_actor(ray, actor, function):
    return ray.get(actor.__ray_call__.remote(function))


def test_workers_do_not_import_from_the_working_directory(ray, start_directory):
    assert str(start_directory) not in ray.get(ray.remote(lambda: sys.path).remote())


def test_apex_actors_have_their_own_epsilons_and_a_slow_replay_applies_backpressure(ray):
    class SlowBuffer(fulmen.PrioritizedBuffer):
        def add(self, rows, priorities=None):
            time.sleep(0.02)
            assert priorities.shape == rows.reward.shape
            super().add(rows, priorities)

    unconsumed_row_counts, epsilons = [], []

    def inspect_actors(apex, _):
        source = apex.trainer.datamodule.source
        write_count, row_count = call_on_actor(
            ray, source.replay.server, lambda server: (server.buffer.write_count, len(server.buffer))
        )
        unconsumed_row_counts.append(write_count - apex.clock.env_steps)
        assert row_count <= 200
        if apex.clock.is_finished:
            for slot in source.pool.slots:
                epsilons.append(call_on_actor(ray, slot.actor, lambda actor: float(actor.collector.policy.epsilon)))

    experience = make_experience(Counter, SlowBuffer(200), 2000, actors=4)
    fit(
        apex := fulmen.ApeX(experience.spaces, SMALL, warmup_steps=100, batch_size=8),
        experience,
        IterationCallback(inspect_actors),
    )
    assert epsilons == pytest.approx([0.4, 0.0472, 0.00556, 0.000655], rel=2e-3)
    assert apex.context.request.compute_actor_epsilon(0, 1) == 0.4
    assert max(unconsumed_row_counts) <= 4 * 20
    assert apex.clock.updates == 2000 // 16 - 99 // 16
    assert {"ray/policy_lag", "ray/replay_ratio", "ray/actor_steps_per_second"} <= apex.reporter.latest.keys()


def test_initial_priorities_are_the_td_errors_of_the_actor_network():
    experience = fulmen.Experience(Counter, fulmen.PrioritizedBuffer())
    apex = fulmen.ApeX(experience.spaces, fulmen.Model(hidden_sizes=()), dueling=False)
    layer = apex.policy.network.layers.layers[0]
    layer.weight.data, layer.bias.data = torch.tensor([[1.0], [3.0]]), torch.zeros(2)
    obs, next_obs = {"obs": np.float32([[1]])}, {"obs": np.float32([[2]])}
    rows = fulmen.Transitions(obs, np.float32([[0]]), np.float32([5]), next_obs, np.float32([0.5]))
    assert compute_initial_priorities(apex.policy, rows).tolist() == [5 + 0.5 * 6 - 1]


@pytest.mark.parametrize(("ending", "final_discounts"), [("truncated", (0.25, 0.5)), ("terminated", (0.0, 0.0))])
def test_apex_actors_bootstrap_from_the_final_observation_only_at_a_time_limit(ray, ending, final_discounts):
    samples = []

    def sample_replay(apex, _):
        if apex.clock.is_finished:
            server = apex.trainer.datamodule.source.replay.server
            samples.append(call_on_actor(ray, server, lambda server: server.buffer.sample(500).rows))

    experience = make_experience(functools.partial(Counter, 3, ending), fulmen.PrioritizedBuffer(999, n_step=2), 200)
    fit(
        fulmen.ApeX(experience.spaces, SMALL, gamma=0.5, warmup_steps=100, batch_size=8),
        experience,
        IterationCallback(sample_replay),
    )
    (rows,) = samples
    transitions = np.column_stack([rows.obs["obs"], rows.reward, rows.next_obs["obs"], rows.discount])
    expected = {(0, 1.5, 2, 0.25), (1, 1.5, 3, final_discounts[0]), (2, 1, 3, final_discounts[1])}
    assert set(map(tuple, transitions.tolist())) == expected


def test_impala_gets_ratios_from_stale_weights_and_bootstraps_at_a_time_limit():
    max_log_ratios = []

    class RecordingVTraceBuffer(fulmen.VTraceBuffer):
        def estimate(self, steps, value, next_value, gamma, log_prob=None):
            max_log_ratios.append(float(abs(log_prob - steps.log_prob).max()))
            return super().estimate(steps, value, next_value, gamma, log_prob)

    experience = make_experience(Constant, RecordingVTraceBuffer(4), 32 * 200)
    impala = fulmen.IMPALA(experience.spaces, SMALL, gamma=0.5, lr=0.01, lr_schedule="linear", normalize_rewards=False)
    fit(impala, experience)
    assert max_log_ratios[0] < 1e-6 and max_log_ratios[1] > 1e-3
    assert impala.reporter.latest["ray/policy_lag"] == 1
    value = impala.policy.predict_values({"obs": torch.ones(1, 1)}, torch.zeros(1, 0))
    assert value.item() == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    "overrides",
    [
        (*get_smoke_test_overrides("ppo"), "buffer=vtrace", "model.memory=gru", "env=toy_envs:Masked-v0"),
        (*get_smoke_test_overrides("sac"), "model.normalize_obs=true", "total_steps=512"),
        (*get_smoke_test_overrides("r2d2"), "env=toy_envs:Cue-v0", "buffer.block_length=8", "total_steps=512"),
    ],
)
def test_other_algorithms_collect_on_ray(overrides):
    run = train(*overrides, "collector=ray", ONE_ACTOR)
    assert (
        run.summary["updates"] > 0
        and run.read_column("episode/return")
        and run.read_column("ray/learner_updates_per_second")
    )


def test_a_checkpoint_holds_the_replay_and_resumes():
    overrides = (
        *get_smoke_test_overrides("apex"),
        ONE_ACTOR,
        "total_steps=1024",
        "run_dir=run",
        format_signal_override(256),
    )
    assert run_cli("train", *overrides).exit_code == 130
    assert next(Path("run/checkpoints").glob("replay-*")).stat().st_size > 256 * 40
    assert run_cli("train", "resume=run").assert_success().stderr == ""
    assert (Run().summary["env_steps"], Run().summary["updates"]) == (1024, 244)


def test_a_killed_actor_is_restarted(ray):
    killed_pids = []

    def kill_actor_once(apex, _):
        (slot,) = apex.trainer.datamodule.source.pool.slots
        if not killed_pids:
            killed_pids.append(call_on_actor(ray, slot.actor, lambda _: os.getpid()))
            os.kill(killed_pids[0], signal.SIGKILL)

    experience = make_experience(Counter, fulmen.ReplayBuffer(999), 400)
    fit(
        fulmen.ApeX(experience.spaces, SMALL, warmup_steps=40, batch_size=8),
        experience,
        IterationCallback(kill_actor_once),
    )
    assert experience.context.clock.is_finished and experience.source.pool.slots[0].start_count == 2


def test_env_method_calls_reach_all_actors_once_across_a_restart_and_a_resume(ray):
    results = []

    def make_run():
        collector = fulmen.RayCollector(actors=2)
        settings = {"total_steps": 1000, "num_envs": 1, "evaluation": NO_EVALUATION, "collector": collector}
        experience = fulmen.Experience(Levels, fulmen.VTraceBuffer(5), **settings)
        experience.call_env_method("raise_level", 10)
        return fulmen.IMPALA(experience.spaces, SMALL), experience

    def raise_levels(impala, _):
        experience = impala.trainer.datamodule
        if len(results) == 1:
            ray.kill(experience.source.pool.slots[0].actor)
            with pytest.raises(UsageError, match="Did you mean raise_level"):
                experience.call_env_method("raise_levle")
        results.append(experience.call_env_method("raise_level", amount=100))
        impala.trainer.should_stop = len(results) >= 2

    impala, experience = make_run()
    fit(impala, experience, IterationCallback(raise_levels)).save_checkpoint("saved.ckpt")
    assert [slot.start_count for slot in experience.source.pool.slots] == [2, 1]
    fit(*make_run(), IterationCallback(raise_levels), ckpt_path="saved.ckpt")
    assert results == [[111, 111], [211, 211], [311, 311]]


def test_a_dead_replay_ends_the_run(ray):
    experience = make_experience(Counter, fulmen.ReplayBuffer(999), 10**4)
    with pytest.raises(FulmenError, match="replay actor has died"):
        fit(
            fulmen.ApeX(experience.spaces),
            experience,
            IterationCallback(lambda *_: ray.kill(experience.source.replay.server)),
        )


@pytest.mark.parametrize(("fault", "phrase"), [("raise", "simulated env failure"), ("crash", "died 3 times in a row")])
def test_an_env_that_always_fails_ends_the_run(fault, phrase):
    result = run_cli(
        "train",
        *get_smoke_test_overrides("apex"),
        ONE_ACTOR,
        "env=toy_envs:Faulty-v0",
        f"env.kwargs={{fault:{fault},fault_step:1}}",
    )
    assert result.exit_code == 1 and phrase in result.stderr


def test_lagging_rollouts_need_vtrace():
    run_cli("train", "algo=ppo", "collector=ray").assert_usage_error("buffer=vtrace")
    run_cli("train", "algo=impala", "buffer=gae").assert_usage_error("buffer=vtrace")


@pytest.mark.parametrize("algo", ["apex", "impala"])
def test_learning_through_actors_does_not_depend_on_units(algo):
    units = ("env.kwargs.obs_offset=1e-3", "env.kwargs.obs_scale=1e-6", "env.kwargs.reward_scale=1e6")
    settings = ("total_steps=3000", "algo.lr=3e-3", "eval.episodes=20", "compile=false")
    run = train(*get_smoke_test_overrides(algo), ONE_ACTOR, "env=units_envs:Sign-v0", *units, *settings)
    assert run.summary["eval_return_mean"] == 1e6

"""Training on simulators through the command line: construction, evaluation, resuming and the saved run."""

import gymnasium as gym
import pytest
import simulator_envs
from harness import Run, fit, get_smoke_test_overrides, run_cli, train
from simulator_envs import Counters, IsaacPoint, SingleInstanceCounters

import fulmen
from fulmen.config.trust import find_requirements

PPO = (*get_smoke_test_overrides("ppo"), "compile=false", "total_steps=128", "env.num_envs=2", "algo.epochs=1")
ISAAC_POINT = "env=simulator_envs:IsaacPoint-v0"
COUNTERS = "env=simulator_envs:Counters-v0"


@pytest.fixture(autouse=True)
def forget_instances():
    IsaacPoint.instances.clear()
    SingleInstanceCounters.instance_count = 0


def make_counters(num_envs, device):
    make_counters.calls.append((num_envs, device))
    return Counters(num_envs, device=device)


def test_one_instance_serves_inspection_and_training_and_a_small_one_evaluates():
    make_counters.calls = []
    evaluation = fulmen.Evaluation(episodes=4, num_envs=2, every_steps=64)
    experience = fulmen.Experience(
        make_counters, fulmen.GAEBuffer(rollout_length=4), total_steps=128, num_envs=16, evaluation=evaluation
    )
    trainer = fit(fulmen.PPO(experience.spaces, compile=False), experience)
    assert make_counters.calls == [(16, "cpu"), (2, "cpu")]
    assert trainer.callback_metrics["eval/return"] == 4


@pytest.mark.parametrize("env_id", ["Counters-v0", "ArrayCounters-v0"])
def test_a_run_is_evaluated_resumed_loaded_and_scored(env_id):
    run = train(*PPO, f"env=simulator_envs:{env_id}", "env.kwargs.mode=NextStep", "env.log_info=[age]")
    assert run.config["env"]["vectorization"] == "native"
    assert run.read_column("eval/return") == run.read_column("eval/info/age") == [4]
    output = run_cli("train", "resume=run", "total_steps=256").assert_success()
    assert (output.stdout + output.stderr).count("instead of resuming") == 1
    assert "return  4 " in run_cli("eval", "run").assert_success().stdout

    env = fulmen.load_env("run")
    assert env.reset(seed=0)[0].tolist() == [0]
    assert [env.step(0)[0].item() for _ in range(3)] == [1, 2, 3]
    policy = fulmen.load_policy("run")
    assert fulmen.evaluate_policy(policy, env, 2).returns.tolist() == [3, 3]
    assert fulmen.evaluate_policy(policy, f"simulator_envs:{env_id}", 3, num_envs=2).returns.tolist() == [3, 5, 3]
    assert fulmen.evaluate_policy(policy, Counters(2), 3).returns.tolist() == [3, 5, 3]


def test_gymnasiums_own_batched_form_is_used_only_on_request():
    assert fulmen.Experience("CartPole-v1", fulmen.GAEBuffer()).simulator is None
    run = train(*PPO, "env=CartPole-v1", "env.vectorization=native", "eval.env=CartPole-v1")
    assert run.read_column("eval/return")[0] > 5


def test_wrappers_are_vector_wrappers():
    wrapper = "{_target_:gymnasium.wrappers.vector.ClipReward,max_reward:0.5}"
    run = train(*PPO, "env=simulator_envs:ArrayCounters-v0", f"env.wrappers=[{wrapper}]")
    assert run.read_column("eval/return") == [2]


def test_a_single_instance_is_evaluated_and_no_evaluation_step_enters_training():
    overrides = ("compile=false", "env.num_envs=2", "buffer.n_step=3", "algo.gamma=0.5", "checkpoint.replay=true")
    evaluation = ("eval.episodes=3", "eval.every_steps=20", "eval.reset_options.marker=true")
    source = "env=simulator_envs:SingleInstanceCounters-v0"
    run = train(*get_smoke_test_overrides("dqn"), source, *overrides, *evaluation, "algo.normalize_rewards=true")
    assert run.read_column("eval/return") == [7007] * 10
    assert set(run.read_column("episode/return")) == {7}
    assert (run.directory / "checkpoints" / "best.ckpt").exists()
    assert max(float(tensor[1:].abs().max()) for name, tensor in run.weights.items() if "packed" in name) < 10


def test_n_step_rows_end_where_an_evaluation_restarts_the_episodes():
    buffer = fulmen.ReplayBuffer(capacity=100, n_step=3)
    evaluation = fulmen.Evaluation(episodes=1, every_steps=4, reset_options={"marker": True})
    experience = fulmen.Experience(SingleInstanceCounters, buffer, total_steps=12, num_envs=1, evaluation=evaluation)
    settings = {"gamma": 0.5, "warmup_steps": 6, "train_every_steps": 1, "batch_size": 2, "compile": False}
    fit(fulmen.DQN(experience.spaces, fulmen.Model([4]), **settings), experience)
    batch = buffer.sample(500).rows
    columns = (batch.obs["obs"][:, 0], batch.next_obs["obs"][:, 0], batch.reward, batch.discount)
    rows = set(zip(*(column.tolist() for column in columns), strict=True))
    assert rows == {(0, 3, 1.75, 0.125), (1, 4, 1.75, 0.125), (2, 4, 1.5, 0.25), (3, 4, 1, 0.5)}


def test_an_isaac_lab_task_is_constructed_once_and_keeps_its_curriculum():
    overrides = ("env.kwargs.rewards.weight=2", "env.randomize_episode_ages=true", "eval.every_steps=64")
    run = train(*PPO, ISAAC_POINT, *overrides)
    (env,) = IsaacPoint.instances
    assert env.is_closed and env.cfg.compute_final_obs and (env.num_envs, env.cfg.rewards.weight) == (2, 2)
    assert env.common_step_counter == 64
    assert run.read_column("eval/length") == [20, 20]
    assert run.read_column("env/Episode_Termination/time_out") == [1, 1]
    assert (run.config["model"]["actor_keys"], run.config["model"]["critic_keys"]) == (["policy"], ["critic"])
    run_cli("train", "resume=run", "total_steps=192").assert_success()
    assert IsaacPoint.instances[-1].common_step_counter == 96
    run_cli("eval", "run", "--episodes", "2").assert_success()
    assert len(IsaacPoint.instances) == 3


def test_an_episode_that_does_not_end_is_scored_on_its_first_steps():
    run = train(*PPO, COUNTERS, "env.kwargs.lengths=[3,1000]", "eval.max_episode_steps=9")
    assert (run.read_column("eval/return"), run.read_column("eval/cut_fraction")) == ([6], [0.5])


def test_a_video_shows_a_simulator_that_can_render():
    train(*PPO, "env=simulator_envs:ManiSkillCounters-v0")
    run_cli("eval", "run", "--video", "episode.gif").assert_success()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((COUNTERS, "env.vectorization=async"), "Counters-v0 steps its envs as one batch"),
        (("env=Pendulum-v1", "env.vectorization=native"), "Pendulum-v1 is neither"),
        ((COUNTERS, "env.kwargs.lenghts=[1]"), "takes no argument lenghts. Did you mean lengths?"),
        ((COUNTERS, "env.kwargs.num_envs=3"), "Set env.num_envs"),
        ((COUNTERS, "env.wrappers=[gymnasium.wrappers.ClipAction]"), "ClipAction wraps one env"),
        ((COUNTERS, "env.reset_options.level=1"), "would not reach the resets"),
        ((COUNTERS, "env.randomize_episode_ages=true"), "but Counters-v0 has neither"),
        ((COUNTERS, "env.log_info=[aeg]"), "first episode of Counters-v0 has that key in its info. Did you mean age?"),
        ((COUNTERS, "eval.video=true"), 'render mode "rgb_array"'),
        ((COUNTERS, "collector=ray", "buffer=vtrace"), "Counters-v0 is one batch"),
        (("env=simulator_envs:ArrayCounters-v0", "env.frame_stack=2"), "ArrayCounters-v0 returns arrays"),
        ((ISAAC_POINT, "env.kwargs.rewards.wieght=1"), "rewards.wieght is not a setting of IsaacPoint-v0"),
        ((ISAAC_POINT, "eval.env_kwargs.rewards.weight=2"), "a process can hold only one"),
        ((ISAAC_POINT, "eval.video=true"), "cannot record"),
        (("env=Mjlab-Cartpole-Balance",), "env=mjlab/Mjlab-Cartpole-Balance"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(overrides, message):
    run_cli("train", "run_dir=run", *PPO, *overrides).assert_usage_error(message)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "observation 'obs' of FaultyCounters-v0 has the shape [2, 2], and [2, 1] is expected"),
        ("device", "reward of FaultyCounters-v0 is on the device meta"),
        ("dtype", "terminated flag of FaultyCounters-v0 has the dtype torch.float32"),
        ("not_finite", "reward is not finite (nan) in env 1 of FaultyCounters-v0, at its step 40"),
        ("four_values", "step of FaultyCounters-v0 must return"),
    ],
)
def test_a_faulty_step_names_the_env_and_the_cause_and_the_run_is_saved(fault, message):
    overrides = ("env=simulator_envs:FaultyCounters-v0", f"env.kwargs.fault={fault}", "env.kwargs.first_step=40")
    result = run_cli("train", "run_dir=run", *PPO, *overrides)
    assert result.exit_code and message in result.stderr and "Traceback" not in result.stderr
    assert Run().read_checkpoint()["fulmen"]["clock"]["env_steps"] == 64


def test_last_observations_with_an_undeclared_autoreset_mode_are_refused():
    class Undeclared(gym.vector.VectorWrapper):
        metadata = {}

    experience = fulmen.Experience(Undeclared(Counters(2)), fulmen.GAEBuffer())
    with pytest.raises(fulmen.UsageError, match="resets in the same step"):
        fit(fulmen.PPO(experience.spaces, compile=False), experience)


@pytest.mark.parametrize(
    ("env", "needs_trust"),
    [
        ({"id": "mjlab/Mjlab-Cartpole-Balance", "kwargs": {"episode_length_s": 5}}, False),
        ({"id": "gymnax/Breakout-MinAtar"}, False),
        ({"id": f"{simulator_envs.__name__}:Counters-v0"}, True),
        ({"id": " gymnax/MNISTBandit-bsuite"}, True),
        ({"id": "mjlab/Mjlab-Cartpole-Balance", "kwargs": {"sim": {"nan_guard": {"output_dir": "dumps"}}}}, True),
    ],
)
def test_ids_that_import_download_or_write_need_trust(env, needs_trust):
    assert any(find_requirements({"env": env})) == needs_trust


@pytest.mark.parametrize("algo", ["a2c", "impala", "rainbow", "apex", "r2d2", "sac", "td3"])
def test_every_algorithm_trains_on_a_single_instance(algo):
    source = ("env=simulator_envs:SingleInstanceCounters-v0", f"env.kwargs.continuous={algo in ('sac', 'td3')}")
    overrides = ("compile=false", "collector=local", "env.num_envs=4", "total_steps=256", "eval.every_steps=128")
    run = train(*get_smoke_test_overrides(algo), *source, *overrides)
    assert run.read_column("eval/return") == [7, 7] and run.summary["updates"]


def test_the_run_of_a_vector_env_object_is_scored_on_single_envs():
    env = gym.make_vec("Pendulum-v1", 2, max_episode_steps=5)
    experience = fulmen.Experience(env, fulmen.GAEBuffer(rollout_length=4), total_steps=8)
    fit(
        fulmen.PPO(experience.spaces, compile=False),
        experience,
        fulmen.Checkpoints("run/checkpoints"),
        enable_checkpointing=True,
    )
    assert "length  5" in run_cli("eval", "run", "--episodes", "2").assert_success().stdout


def test_a_second_construction_that_fails_names_the_settings_that_need_it():
    overrides = ("env=simulator_envs:SingleInstanceCounters-v0", "eval.env_kwargs.continuous=false")
    result = run_cli("train", "run_dir=run", *PPO, *overrides)
    assert result.exit_code and "may allow only one instance. eval.env_kwargs" in result.stderr


def test_evaluations_do_not_repeat_the_fallback_line():
    overrides = ("env.kwargs.final_key=null", "env.kwargs.ending=truncated", "eval.every_steps=64")
    result = run_cli("train", "run_dir=run", *PPO, "env=simulator_envs:ArrayCounters-v0", *overrides).assert_success()
    assert (result.stdout + result.stderr).count("gives no last observation") == 1


def test_evaluations_on_the_training_instance_leave_time_for_whole_episodes():
    experience = fulmen.Experience("simulator_envs:IsaacPoint-v0", fulmen.GAEBuffer(), total_steps=400, num_envs=4)
    assert experience.eval_every_steps == 2 * 20 * 4
    experience.close()
    result = run_cli("train", "run_dir=run", *PPO, ISAAC_POINT, "eval.every_steps=30").assert_success()
    assert "Raise it above 40." in result.stdout + result.stderr

import json

import gymnasium as gym
import pytest
from env_harness import collect_outcomes, make_config, open_envs
from gymnasium.vector import AutoresetMode
from harness import ROLLOUT_SMOKE_TEST, Run, run_cli, train
from toy_envs import Levels

from fulmen.errors import UsageError

LEVELS = (*ROLLOUT_SMOKE_TEST, "env=toy_envs:Levels-v0", "env.num_envs=2", "buffer.rollout_length=7", "algo.epochs=1")


def make_vector_env(mode):
    return gym.vector.SyncVectorEnv([lambda: Levels(4), lambda: Levels(7)], autoreset_mode=mode)


def collect_infos(envs, step_count):
    envs.reset(range(envs.num_envs))
    return [info for *_, infos in collect_outcomes(envs, step_count) for info in infos]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_envs_sums_include_the_last_step_and_not_the_reset(mode):
    with open_envs(make_vector_env(mode), log_info_sum="cost") as envs:
        assert collect_infos(envs, 9) == [{"cost": 2}, {"cost": 3}, {"cost": 2}]


def test_a_key_may_be_summed_and_read_from_the_last_step():
    with open_envs(lambda: Levels(4), vectorization="async", log_info="cost", log_info_sum="cost") as envs:
        assert collect_infos(envs, 8) == [{"cost": 1, "cost_sum": 2}] * 2


def test_an_ale_games_info_is_summed():
    with open_envs("ALE/Breakout-v5", kwargs={"max_num_frames_per_episode": 60}, log_info_sum="lives") as envs:
        envs.reset([0])
        events = [envs.step() for _ in range(20)]
    length, (event,) = next((index + 1, step_events) for index, step_events in enumerate(events) if step_events)
    assert event.info == {"lives": 5 * length}


def test_a_summed_key_that_is_missing_or_not_a_number_is_named():
    with open_envs(lambda: Levels(2), log_info_sum="costs") as envs:
        envs.reset([0])
        envs.step()
        assert "env.log_info_sum=costs" in (warning := envs.step()[0].missing_info["costs"]) and ": cost." in warning
    with open_envs("Taxi-v4", log_info_sum="action_mask") as envs, pytest.raises(UsageError, match="one number"):
        collect_infos(envs, 1)


def test_options_and_sums_reach_training_evaluation_a_resume_and_the_eval_command():
    settings = (*LEVELS, "env.reset_options.start=1", "eval.reset_options.start=2", "env.log_info_sum=cost")
    train(*settings, "total_steps=14")
    assert run_cli("train", "resume=run", "total_steps=28").assert_success().stderr == "", "the episodes are restored"
    run = Run()
    assert (run.read_column("episode/length"), run.read_column("episode/info/cost")) == ([4, 4], [2, 2])
    assert (run.read_column("eval/length")[-1], run.read_column("eval/info/cost")[-1]) == (3, 1)
    result = json.loads(run_cli("eval", "run", "--json", "--episodes=2").assert_success().stdout)
    assert (result["length"], result["info/cost"], result["reset_options"]) == (3, 1, {"start": 2})


def test_a_vector_env_takes_options_only_if_it_leaves_resets_to_fulmen():
    vector_env = gym.vector.SyncVectorEnv([lambda: Levels(4)], autoreset_mode=AutoresetMode.DISABLED)
    with open_envs(vector_env, reset_options={"start": 2}) as envs:
        envs.reset([0])
        assert [obs for obs, *_ in collect_outcomes(envs, 4)] == [[[3]], [[2]]] * 2
    with pytest.raises(UsageError, match=r"AutoresetMode\.DISABLED"):
        make_config(make_vector_env(AutoresetMode.NEXT_STEP), reset_options={"start": 2})
    with pytest.raises(UsageError, match="takes no reset options"):
        open_envs("ALE/Pong-v5", reset_options={"start": 2})

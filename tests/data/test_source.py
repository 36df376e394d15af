import pytest
from harness import NO_EVALUATION, ROLLOUT_SMOKE_TEST, IterationCallback, fit, run_cli, train
from toy_envs import Counter

import fulmen


def test_a_resume_logs_that_it_replays_actions():
    train(
        *ROLLOUT_SMOKE_TEST, "env=toy_envs:Counter-v0", "env.kwargs.length=1000", "total_steps=256", "eval.episodes=0"
    )
    assert "Replaying 256 logged actions" in run_cli("train", "resume=run", "total_steps=512").assert_success().stdout
    assert (
        "Replaying"
        not in run_cli("train", "resume=run", "total_steps=768", "env.restore=false").assert_success().stdout
    )


@pytest.mark.parametrize("missing_keys", [("collector",), ("cutter",), ("collector", "cutter")])
def test_a_state_saved_after_an_error_resumes(missing_keys):
    seeds = []

    class SeedRecordingEnv(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    def make_run(total_steps):
        experience = fulmen.Experience(
            SeedRecordingEnv, fulmen.ReplayBuffer(64, n_step=3), total_steps=total_steps, evaluation=NO_EVALUATION
        )
        seeds.clear()
        return fulmen.DQN(experience.spaces, warmup_steps=4, batch_size=4), experience

    def save_partial_state(algorithm, _):
        if algorithm.clock.env_steps == 8:
            state = algorithm.trainer.datamodule.get_rank_state() | dict.fromkeys(missing_keys)
            algorithm.trainer.datamodule.get_rank_state = lambda *_, **__: state
            algorithm.trainer.save_checkpoint("emergency.ckpt")

    fit(*make_run(8), IterationCallback(save_partial_state))
    first_seed, (algorithm, experience) = seeds[0], make_run(16)
    fit(algorithm, experience, ckpt_path="emergency.ckpt")
    assert experience.context.clock.env_steps == 16 and seeds[0] is not None
    assert (seeds[0] != first_seed) == ("collector" in missing_keys)

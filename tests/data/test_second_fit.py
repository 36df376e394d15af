"""Calling `fit` again on the same objects, as in a notebook."""

import signal
import warnings

import pytest
import torch
from harness import IterationCallback, fit
from toy_envs import Counter

import fulmen

SMALL = fulmen.Model(hidden_sizes=(8,))


def make_experience(buffer):
    evaluation = fulmen.Evaluation(episodes=1, every_steps=0)
    return fulmen.Experience(Counter, buffer, total_steps=64, num_envs=1, log_every_steps=8, evaluation=evaluation)


def interrupt_at(env_steps):
    def send_signal(algorithm, _):
        if algorithm.clock.env_steps == env_steps:
            signal.raise_signal(signal.SIGINT)

    return IterationCallback(send_signal)


def count_optimizer_steps(algorithm):
    (state,) = algorithm.optimizer.optimizer.state.values()
    return int(state["step"])


def test_after_ctrl_c_the_run_continues_with_its_steps_replay_epsilon_and_optimizer_state():
    experience, epsilons = make_experience(fulmen.ReplayBuffer(100)), []
    dqn = fulmen.DQN(experience.spaces, SMALL, warmup_steps=8, threads=3)
    thread_count, handler, filters = torch.get_num_threads(), signal.getsignal(signal.SIGINT), list(warnings.filters)
    with pytest.raises(SystemExit):
        fit(dqn, experience, interrupt_at(32))
    assert signal.getsignal(signal.SIGINT) is handler
    assert (torch.get_num_threads(), warnings.filters) == (thread_count, filters)

    fit(dqn, experience, IterationCallback(lambda *_: epsilons.append(float(dqn.policy.epsilon))))
    assert epsilons == pytest.approx([0.05] * 4)
    assert (dqn.clock.env_steps, len(experience.buffer)) == (64, 64)
    assert dqn.clock.updates == count_optimizer_steps(dqn) == 15


def test_the_same_trainer_continues_and_evaluates_after_a_stop():
    experience = make_experience(fulmen.GAEBuffer(8))
    ppo = fulmen.PPO(experience.spaces, SMALL, epochs=1)
    trainer = fit(ppo, experience, interrupt_at(16), fulmen.Stop())
    assert ppo.clock.env_steps == 24 and ppo.reporter.score is None
    trainer.fit(ppo, experience)
    assert ppo.clock.env_steps == 64 and ppo.reporter.score is not None
    assert count_optimizer_steps(ppo) == 8


def test_after_a_finished_run_or_with_another_experience_the_steps_start_from_zero():
    experience = make_experience(fulmen.GAEBuffer(8))
    ppo = fulmen.PPO(experience.spaces, SMALL, epochs=1)
    for next_experience in (experience, experience, make_experience(fulmen.GAEBuffer(8))):
        fit(ppo, next_experience)
        assert (ppo.clock.env_steps, ppo.clock.updates) == (64, 8)
    assert count_optimizer_steps(ppo) == 24

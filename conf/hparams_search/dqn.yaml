# @package _global_
defaults:
  - _optuna
  - override /algo: dqn

hydra:
  sweeper:
    params:
      algo.lr: tag(log, interval(5e-5, 5e-3))
      algo.gamma: choice(0.98, 0.99, 0.995)
      algo.batch_size: choice(32, 64, 128)
      algo.target_every_steps: choice(100, 250, 1000, 4000)
      algo.exploration_fraction: interval(0.05, 0.5)
      buffer.n_step: choice(1, 3, 5)

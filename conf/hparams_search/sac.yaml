# @package _global_
defaults:
  - _optuna
  - override /algo: sac

hydra:
  sweeper:
    params:
      algo.lr: tag(log, interval(5e-5, 3e-3))
      algo.gamma: choice(0.95, 0.98, 0.99)
      algo.batch_size: choice(64, 128, 256)
      algo.tau: choice(0.002, 0.005, 0.02)
      buffer.n_step: choice(1, 3)

# @package _global_
defaults:
  - _optuna
  - override /algo: ppo

hydra:
  sweeper:
    params:
      algo.lr: tag(log, interval(1e-5, 3e-3))
      algo.gamma: choice(0.9, 0.98, 0.99, 0.995)
      algo.epochs: choice(4, 10, 20)
      algo.clip_range: choice(0.1, 0.2, 0.3)
      algo.entropy_coef: choice(0.0, 0.001, 0.01)
      buffer.gae_lambda: choice(0.8, 0.9, 0.95, 0.98)
      buffer.rollout_length: choice(32, 128, 512)

# The settings of CleanRL's dqn_atari.py. docs/scores.md lists the differences.
total_steps: 10_000_000
algo:
  lr: 1.0e-4
  batch_size: 32
  double: false
  td_loss_function: mse
  warmup_steps: 80_000
  target_every_steps: 1000
  epsilon_end: 0.01
  exploration_fraction: 0.1
  normalize_rewards: false

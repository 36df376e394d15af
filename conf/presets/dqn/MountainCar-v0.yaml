# After the RL Baselines3 Zoo's recipe. With normalised observations, most seeds never found the goal.
total_steps: 120_000
buffer: {capacity: 30_000, n_step: 4}
algo:
  batch_size: 128
  lr: 4.0e-3
  lr_schedule: linear
  double: false
  train_every_steps: 16
  updates_per_train: 4
  target_every_steps: 600
  epsilon_end: 0.07
  normalize_rewards: false
model: {normalize_obs: false}

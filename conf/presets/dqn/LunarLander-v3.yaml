# With double Q-learning or longer returns, some seeds hover for ever instead of landing.
total_steps: 100_000
env: {num_envs: 4}
buffer: {capacity: 30_000, n_step: 3}
algo:
  batch_size: 128
  lr: 1.0e-3
  lr_schedule: linear
  double: false
  dueling: true
  updates_per_train: 2
  target_every_steps: 100
  epsilon_end: 0.1
  exploration_fraction: 0.12
  normalize_rewards: false
model: {normalize_obs: true}

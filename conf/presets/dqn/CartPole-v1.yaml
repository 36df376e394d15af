# Late in the run, few episodes fail. The Huber loss would discount those as outliers, and a smaller buffer evict them.
total_steps: 120_000
env: {num_envs: 8}
buffer: {capacity: 120_000, n_step: 20}
algo:
  gamma: 0.995
  lr: 6.0e-3
  lr_schedule: linear
  td_loss_function: mse
  double: false
  dueling: true
  train_every_steps: 256
  updates_per_train: 24
  target_every_steps: 256
  epsilon_end: 0.2
  exploration_fraction: 0.1
  normalize_rewards: false
model: {hidden_sizes: [32, 32], activation: elu, normalize_obs: true}

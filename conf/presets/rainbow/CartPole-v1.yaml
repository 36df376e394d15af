# After dqn/CartPole-v1.
total_steps: 120_000
env: {num_envs: 8}
buffer: {capacity: 120_000, n_step: 20}
algo:
  gamma: 0.995
  lr: 6.0e-3
  lr_schedule: linear
  atoms: 21
  train_every_steps: 256
  updates_per_train: 28
  target_every_steps: 256
  normalize_rewards: false
model: {hidden_sizes: [32, 32], activation: elu, normalize_obs: true}

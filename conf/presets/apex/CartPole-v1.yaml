# After dqn/CartPole-v1. With the default exponent, one of two actors would hardly explore.
total_steps: 200_000
buffer: {capacity: 200_000, n_step: 20}
algo:
  gamma: 0.995
  lr: 6.0e-3
  lr_schedule: linear
  td_loss_function: mse
  batch_size: 128
  train_every_steps: 16
  target_every_steps: 1024
  max_grad_norm: 10.0
  epsilon_exponent: 1.5
  normalize_rewards: false
model: {hidden_sizes: [32, 32], activation: elu, normalize_obs: true}

# With model.memory. Tuned on CartPole without its velocities.
total_steps: 150_000
env: {num_envs: 32}
buffer: {rollout_length: 32, gae_lambda: 0.95}
algo: {batch_size: 512, epochs: 8, gamma: 0.995, lr: 3.0e-3, lr_schedule: linear, clip_schedule: linear, normalize_rewards: true}
model: {hidden_sizes: [64], memory_size: 32, activation: relu, normalize_obs: true}

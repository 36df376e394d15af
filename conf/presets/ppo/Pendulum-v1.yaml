total_steps: 100_000
buffer: {rollout_length: 256, gae_lambda: 0.8}
algo: {batch_size: 128, epochs: 10, gamma: 0.95, lr: 2.0e-3, lr_schedule: linear, normalize_rewards: true}
model: {normalize_obs: true}

total_steps: 1_000_000
env: {num_envs: 16}
buffer: {rollout_length: 256, gae_lambda: 0.98}
algo: {batch_size: 128, epochs: 8, gamma: 0.999, lr: 1.0e-3, lr_schedule: linear, entropy_coef: 0.005, normalize_rewards: true}
model: {normalize_obs: true}

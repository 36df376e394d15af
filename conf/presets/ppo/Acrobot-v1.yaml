total_steps: 150_000
env: {num_envs: 16}
buffer: {rollout_length: 128, gae_lambda: 0.94}
algo: {batch_size: 256, epochs: 4, lr: 2.0e-3, lr_schedule: linear, normalize_rewards: true}
model: {normalize_obs: true}

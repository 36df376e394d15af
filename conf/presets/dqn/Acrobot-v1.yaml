total_steps: 60_000
env: {num_envs: 4}
buffer: {capacity: 50_000, n_step: 3}
algo: {batch_size: 128, lr: 1.0e-3, lr_schedule: linear, target_every_steps: 250, exploration_fraction: 0.15, normalize_rewards: false}
model: {normalize_obs: false}

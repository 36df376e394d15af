total_steps: 300_000
env: {num_envs: 64}
buffer: {rollout_length: 32, gae_lambda: 0.95}
algo: {batch_size: 512, epochs: 8, gamma: 0.995, lr: 1.0e-3, lr_schedule: linear, clip_schedule: linear}

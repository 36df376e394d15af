total_steps: 400_000
env: {num_envs: 64}
buffer: {rollout_length: 32, gae_lambda: 0.94}
algo: {batch_size: 512, epochs: 4, lr: 2.0e-3, lr_schedule: linear}

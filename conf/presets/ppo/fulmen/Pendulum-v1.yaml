total_steps: 400_000
env: {num_envs: 64, randomize_episode_ages: true}
buffer: {rollout_length: 32, gae_lambda: 0.8}
algo: {batch_size: 512, epochs: 4, gamma: 0.95, lr: 3.0e-3, lr_schedule: linear}

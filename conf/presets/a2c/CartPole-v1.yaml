total_steps: 200_000
env: {num_envs: 16}
buffer: {rollout_length: 16}
algo: {gamma: 0.995, lr: 2.0e-3, lr_schedule: linear, normalize_rewards: true}
model: {normalize_obs: true}

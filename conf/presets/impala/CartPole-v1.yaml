# After a2c/CartPole-v1.
total_steps: 400_000
env: {num_envs: 16}
buffer: {rollout_length: 16}
algo: {gamma: 0.995, lr: 1.5e-3, lr_schedule: linear, entropy_coef: 0.0, normalize_rewards: true}
model: {normalize_obs: true}

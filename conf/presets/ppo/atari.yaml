# The settings of Schulman et al. 2017, as the RL Baselines3 Zoo has them. docs/scores.md lists the differences.
total_steps: 10_000_000
algo: {batch_size: 256, epochs: 4, lr: 2.5e-4, lr_schedule: linear, clip_range: 0.1, clip_schedule: linear, entropy_coef: 0.01, normalize_rewards: false}

total_steps: 1_000_000
algo: {warmup_steps: 10_000, normalize_rewards: false}
model: {normalize_obs: false}

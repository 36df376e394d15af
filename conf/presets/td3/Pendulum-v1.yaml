total_steps: 12_000
algo: {lr: 2.0e-3, gamma: 0.98, normalize_rewards: false}
model: {hidden_sizes: [64, 64], normalize_obs: false}

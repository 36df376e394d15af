# With gamma=0.99 or less, a cart that drifts off the track within 500 steps is hardly penalised.
total_steps: 100_000
buffer: {rollout_length: 64, gae_lambda: 0.95}
algo: {batch_size: 256, epochs: 8, gamma: 0.995, lr: 1.0e-3, lr_schedule: linear, clip_schedule: linear, normalize_rewards: true}
model: {normalize_obs: true}

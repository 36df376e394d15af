# As in Kapturowski et al. 2019, value rescaling replaces reward clipping. docs/scores.md lists the differences.
total_steps: 10_000_000
env: {clip_rewards: false, life_loss: false}
algo:
  gamma: 0.997
  lr: 1.0e-4
  warmup_steps: 20_000
  target_every_steps: 8000
  epsilon_end: 0.01
  exploration_fraction: 0.1
  normalize_rewards: false

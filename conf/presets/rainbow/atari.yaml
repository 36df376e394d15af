# The hyperparameters of Hessel et al. 2018, on a different network and budget. docs/scores.md lists the differences.
total_steps: 10_000_000
algo:
  lr: 6.25e-5
  optimizer: {_target_: torch.optim.Adam, eps: 1.5e-4}
  batch_size: 32
  value_min: -10.0
  value_max: 10.0
  warmup_steps: 20_000
  target_every_steps: 8000
  normalize_rewards: false

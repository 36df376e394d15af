# The RL Baselines3 Zoo's settings. docs/scores.md lists the differences.
total_steps: 10_000_000
env: {num_envs: 16}
algo:
  optimizer: {_target_: fulmen.RMSpropTF, alpha: 0.99, eps: 1.0e-5}
  entropy_coef: 0.01
  value_coef: 0.25
  normalize_rewards: false

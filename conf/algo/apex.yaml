# @package _global_
defaults:
  - override /buffer: prioritized
  - override /collector: ray

algo:
  _target_: fulmen.ApeX

suggest:
  total_steps: 500_000
  env: {id: CartPole-v1, num_envs: 4}
  buffer: {n_step: 3, beta_end: 0.4}

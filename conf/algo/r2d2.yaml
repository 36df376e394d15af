# @package _global_
defaults:
  - override /buffer: trajectory

algo:
  _target_: fulmen.R2D2

suggest:
  env: {id: CartPole-v1, num_envs: 8}

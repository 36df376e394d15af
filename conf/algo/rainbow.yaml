# @package _global_
defaults:
  - override /buffer: prioritized

algo:
  _target_: fulmen.Rainbow

suggest:
  env: {id: CartPole-v1}
  buffer: {n_step: 3, alpha: 0.5}

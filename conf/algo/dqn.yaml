# @package _global_
defaults:
  - override /buffer: replay

algo:
  _target_: fulmen.DQN

suggest:
  env: {id: CartPole-v1}

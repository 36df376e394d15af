# @package _global_
defaults:
  - override /buffer: replay

algo:
  _target_: fulmen.TD3

suggest:
  env: {id: Pendulum-v1}

# @package _global_
defaults:
  - override /buffer: replay

algo:
  _target_: fulmen.SAC

suggest:
  env: {id: Pendulum-v1}

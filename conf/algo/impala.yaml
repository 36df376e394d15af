# @package _global_
defaults:
  - override /buffer: vtrace
  - override /collector: ray

algo:
  _target_: fulmen.IMPALA

suggest:
  total_steps: 500_000
  env: {id: CartPole-v1}
  buffer: {rollout_length: 20, gae_lambda: 1.0}

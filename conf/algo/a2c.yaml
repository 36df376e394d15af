# @package _global_
algo:
  _target_: fulmen.A2C

suggest:
  total_steps: 500_000
  env: {id: CartPole-v1}
  buffer: {rollout_length: 5, gae_lambda: 1.0}
  with_memory: # gradients reach back only to a rollout's first step
    buffer: {rollout_length: 32}
    algo: {entropy_coef: 0.02}

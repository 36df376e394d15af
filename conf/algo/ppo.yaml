# @package _global_
algo:
  _target_: fulmen.PPO

suggest: # defaults for other sections; presets and overrides take precedence
  env: {id: CartPole-v1}

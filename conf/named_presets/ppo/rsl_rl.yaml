# The settings with which rsl_rl trains legged robots. They suit thousands of envs, so set env.num_envs and total_steps.
env: {randomize_episode_ages: auto}
buffer: {rollout_length: 24, gae_lambda: 0.95}
algo:
  epochs: 5
  minibatches: 4
  gamma: 0.99
  lr: 1.0e-3
  lr_schedule: adaptive
  desired_kl: 0.01
  clip_range: 0.2
  value_clip_range: 0.2
  value_coef: 1.0
  entropy_coef: 0.01
  max_grad_norm: 1.0
  normalize_rewards: false # value_clip_range and value_coef are tuned for the env's reward units
  optimizer: {_target_: torch.optim.Adam, eps: 1.0e-8}
model:
  hidden_sizes: [512, 256, 128]
  activation: elu
  actor_keys: [auto]
  critic_keys: [auto]

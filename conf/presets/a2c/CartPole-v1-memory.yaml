# With model.memory.
total_steps: 300_000
env: {num_envs: 32}
buffer: {rollout_length: 16}
algo: {gamma: 0.995, lr: 2.0e-3, lr_schedule: linear, entropy_coef: 0.0, normalize_rewards: true}
model: {hidden_sizes: [64], memory_size: 32, activation: relu, normalize_obs: true}

total_steps: 10_000_000
env: {num_envs: 128}
buffer: {rollout_length: 64}
algo: {epochs: 4, minibatches: 8, lr: 5.0e-3, lr_schedule: linear, entropy_coef: 0.01, normalize_rewards: false}
model: {hidden_sizes: [64, 64], activation: relu, normalize_obs: false, image_detection: none}

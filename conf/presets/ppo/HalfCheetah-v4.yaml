total_steps: 1_000_000
env: {num_envs: 4}
buffer: {rollout_length: 512, gae_lambda: 0.92}
algo: {batch_size: 128, gamma: 0.98, lr: 4.0e-4, lr_schedule: linear, normalize_rewards: true}
model: {activation: relu, normalize_obs: true, log_std_init: -1.5}

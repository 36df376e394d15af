# Tuned on Hopper.
total_steps: 1_000_000
env: {num_envs: 4}
buffer: {rollout_length: 512}
algo: {batch_size: 128, lr: 5.0e-4, lr_schedule: linear, normalize_rewards: true}
model: {normalize_obs: true, log_std_init: -1.0}

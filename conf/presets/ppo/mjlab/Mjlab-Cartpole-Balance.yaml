# Sized for a CPU. With the task's own discount of 0.99, a short run often settles on a pole that has fallen.
extends: rsl_rl
total_steps: 196_608
env: {num_envs: 256}
buffer: {rollout_length: 16}
algo: {gamma: 0.92, minibatches: 8, desired_kl: 0.02, normalize_rewards: true, value_clip_range: null}
model: {hidden_sizes: [64, 64], normalize_obs: false}
eval: {every_steps: 98_304} # an episode has 1,000 steps, and each takes the CPU about 25 ms however few envs there are

# mjlab's robots need thousands of envs on a GPU, so set env.num_envs and total_steps.
extends: rsl_rl

# The learner's own process steps the envs.

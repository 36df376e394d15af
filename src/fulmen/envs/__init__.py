"""Making and stepping envs."""

"""A config as plain data, without Hydra: its files, whether it is trusted, and the callables that it names."""

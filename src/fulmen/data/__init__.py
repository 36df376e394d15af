"""The collector, the datasets and the data module: the only code that steps training envs."""

"""Running several jobs under one of the launchers and sweepers of Hydra."""

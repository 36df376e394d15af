"""Running one job: its process, its run directory and its ranks."""

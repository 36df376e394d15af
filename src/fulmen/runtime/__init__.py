"""The services of a run: ranks, the clock, metrics, signals and checkpoint files."""

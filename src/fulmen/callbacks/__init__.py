"""Checkpoints, stops, metrics files and progress."""

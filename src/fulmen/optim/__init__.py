"""Optimizers: flat parameter vectors, and the step from a loss to new weights."""

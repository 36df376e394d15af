"""Pure functions of arrays, tensors and records of them."""

"""Networks, distributions, normalisers and policies."""

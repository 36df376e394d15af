"""The command line, and the only code that imports Hydra.

The modules here are the entry points. They import `multirun`, which imports `launch`, which imports `composition`.
"""

"""The top level of a config."""

ALGORITHM_KEYS = ("seed", "compile", "threads")
"""Arguments of the algorithm that are not in its section."""
EXPERIENCE_KEYS = ("total_steps", "log_every_steps")
RUN_KEYS = ("run_dir", "resume", "init_from", "trust", "preset")
SCALAR_KEYS = (*ALGORITHM_KEYS, *EXPERIENCE_KEYS, *RUN_KEYS)

TARGET_SECTIONS = ("algo", "buffer", "collector", "logger")
"""Sections that name their class in `_target_`."""
SECTIONS = (*TARGET_SECTIONS, "env", "model", "eval", "checkpoint", "stop", "trainer", "callbacks")

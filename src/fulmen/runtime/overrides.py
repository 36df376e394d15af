"""Temporary changes to process-wide state."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """It raises an AttributeError if this version of a library lacks the attribute, so no patch is dropped silently."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set `variables`. On exit, restore all of `os.environ`, since libraries set variables of their own."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in original.items() if os.environ.get(name) != value})

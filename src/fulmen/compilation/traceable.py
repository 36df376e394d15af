"""The declaration that lets a module's code be recorded once and then run without its Python."""

from torch import nn

_DECLARATION = "_is_declared_traceable"


def traceable[Class: type[nn.Module]](cls: Class) -> Class:
    """Declare that an algorithm's updates, or a network's forward pass, can be traced into one graph.

    The Python code then runs only while it is traced. So it must have no side effects on Python objects. Besides its
    arguments, it may read only parameters, buffers, constants, and public attributes of modules that are numbers,
    strings or tuples. Changing such an attribute causes a recompilation, so keep a value that changes often in a
    buffer. Code that converts a tensor to a Python value, as `item()` or an `if` does, runs eagerly with a warning.

    A subclass does not inherit the declaration. The classes of `torch.nn` need none.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"@traceable decorates a subclass of torch.nn.Module, not {cls!r}.")
    setattr(cls, _DECLARATION, True)
    return cls


def find_untraceable_module(root: nn.Module) -> str | None:
    """Return a description of the first module of `root` that prevents tracing, or None if there is none."""
    for module in root.modules():
        module_class = type(module)
        if _DECLARATION not in vars(module_class) and not module_class.__module__.startswith("torch.nn."):
            return f"{module_class.__name__} is not declared with @fulmen.traceable"
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            return f"a {module_class.__name__} has a hook"
        for name, value in vars(module).items():
            if callable(value) and hasattr(module_class, name):
                return f"a {module_class.__name__} overrides its method {name} on the instance"
    return None


def find_gradient_hook(root: nn.Module) -> str | None:
    """Describe the first parameter that has a hook, which every kind of compilation would skip, or return None."""
    return next(
        (f"{name} has a hook" for name, parameter in root.named_parameters() if parameter._backward_hooks), None
    )


def is_traceable(root: nn.Module) -> bool:
    return find_untraceable_module(root) is None

"""Types for constructor arguments. `validate_arguments` enforces them, from Python and the command line alike."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from fulmen.errors import UsageError


def _parse_number(value: Any) -> Any:
    return float(value) if isinstance(value, str) else value  # YAML reads 1e6 as a string


def _normalize_choice(value: Any) -> Any:
    return "none" if value is None or value is False else str(value).lower()  # YAML reads `off` as false


def parse_switch(value: Any) -> Any:
    values_by_word = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
    return values_by_word.get(str(value).lower(), str(value).lower())


def _wrap_scalar_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) or callable(value) else value


AnyCase = BeforeValidator(_normalize_choice)
OneOrMore = BeforeValidator(_wrap_scalar_in_list)

Count = Annotated[int, Field(ge=0), BeforeValidator(_parse_number)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_parse_number)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
NonNegative = Annotated[Finite, Field(ge=0)]
Positive = Annotated[Finite, Field(gt=0)]
Fraction = Annotated[Finite, Field(ge=0, le=1)]
PositiveFraction = Annotated[Finite, Field(gt=0, le=1)]
Names = Annotated[tuple[str, ...], OneOrMore]
Schedule = Annotated[Literal["constant", "linear", "cosine"], AnyCase]
LearningRateSchedule = Annotated[Literal["constant", "linear", "cosine", "adaptive"], AnyCase]
Switch = Annotated[Literal["auto", True, False], BeforeValidator(parse_switch)]

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


class SettingError(UsageError):
    """A value out of range. The message starts with the argument's name."""


class ArgumentRecorder:
    """A base class that records the constructor's arguments, since a subclass may store them transformed."""

    constructor_call: tuple[tuple[Any, ...], dict[str, Any]]
    """The positional and the keyword arguments, as the caller passed them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        vars(instance)["constructor_call"] = args, kwargs
        return instance


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Convert and check the arguments of a call against their annotations."""
    signature = inspect.signature(function)

    @functools.cache
    def get_adapter(name: str) -> pydantic.TypeAdapter[Any]:
        # Pydantic refuses a config for a bare dataclass, so each value is validated inside a tuple.
        tuple_type: Any = types.GenericAlias(tuple, signature.parameters[name].annotation)
        return pydantic.TypeAdapter(tuple_type, config=_CONFIG)

    @functools.wraps(function)
    def call_with_validated_arguments(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if signature.parameters[name].annotation in (inspect.Parameter.empty, Any):
                continue
            try:
                (bound.arguments[name],) = get_adapter(name).validate_python((value,))
            except pydantic.ValidationError as error:
                if isinstance(value, str) and value == "None":  # Python's spelling of null, which `wandb agent` passes
                    with contextlib.suppress(pydantic.ValidationError):
                        (bound.arguments[name],) = get_adapter(name).validate_python((None,))
                        continue
                reason = error.errors()[-1]["msg"].replace("Input should", "it should")
                raise SettingError(f"{name}={value!r} is not valid: {reason}.") from None
        return function(*bound.args, **bound.kwargs)

    return call_with_validated_arguments


def validate_fields[R](cls: type[R]) -> type[R]:
    """Apply `validate_arguments` to the constructor that `dataclass` generated."""
    cls.__init__ = validate_arguments(cls.__init__)  # type: ignore[method-assign]
    return cls

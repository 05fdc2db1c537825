"""The package's exception, and the checks of arguments that raise it."""

from collections.abc import Iterable
from numbers import Integral, Real


class MCDropoutError(ValueError):
    """An input or a configuration that cannot be scored. The message names the cause and the remedy."""


def describe_error(error: BaseException) -> str:
    """Return the type and message of ``error`` on one line, for a warning or the report."""
    text = " ".join(str(error).split())
    return text if isinstance(error, MCDropoutError) else f"{type(error).__name__}: {text[:300]}"


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise ``MCDropoutError`` unless ``value``, the argument ``name``, is one of ``choices``."""
    choices = list(choices)
    if value not in choices:
        raise MCDropoutError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value``, the argument ``name``, as an ``int``. Raise ``MCDropoutError`` unless it is >= ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise MCDropoutError(f"`{name}` must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def check_fraction(name: str, value: object) -> None:
    """Raise ``MCDropoutError`` unless ``value``, the argument ``name``, is strictly between 0 and 1."""
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise MCDropoutError(f"`{name}` must be a number between 0 and 1, such as 0.05 for 5%; got {value!r}.")

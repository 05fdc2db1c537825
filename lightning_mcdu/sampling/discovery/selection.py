"""Selecting the modules that may be stochastic: those that ``layers`` names, or those that were in train mode."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.rng import LOCK
from lightning_mcdu.sampling.noise.interception import get_named_modules, remove_compile_wrappers
from lightning_mcdu.sampling.torchscript import is_scripted_from

Pattern = str | type[nn.Module]
Layers = Pattern | Sequence[Pattern]
Patterns = tuple[Pattern, ...]


def parse_layers(layers: Layers | None) -> Patterns | None:
    """Return the keyword ``layers`` as a tuple of patterns, or raise ``MCDropoutError`` if it is invalid."""
    if layers is None:
        return None
    patterns = tuple(layers) if isinstance(layers, list | tuple | set) else (layers,)
    if not patterns or not all(isinstance(pattern, str | type) for pattern in patterns):
        raise MCDropoutError(f"`layers` must be name patterns such as 'head.*', or module types; got {layers!r}.")
    return patterns


def format_pattern(pattern: Pattern) -> str:
    """Return ``pattern`` as it is written in source code."""
    return repr(pattern) if isinstance(pattern, str) else pattern.__name__


def get_lineage(name: str) -> list[str]:
    """Return the module name ``name`` and the names of its ancestors, innermost first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def find_matching_modules(modules: Mapping[str, nn.Module], pattern: Pattern) -> frozenset[str]:
    """Return the names of the modules that match ``pattern``, and of their descendants."""
    if isinstance(pattern, str):
        matches = {name for name in modules if fnmatchcase(name, remove_compile_wrappers(pattern))}
    else:
        matches = {
            name for name, module in modules.items() if isinstance(module, pattern) or is_scripted_from(module, pattern)
        }
    return frozenset(name for name in modules if not matches.isdisjoint(get_lineage(name)))


def get_frozen_modules(model: nn.Module) -> list[str] | None:
    """Return the names of the modules in eval mode, or ``None`` if ``model`` itself is in eval mode."""
    modules = get_named_modules(model)
    with LOCK:  # passes in another thread change the flags while they hold it
        frozen = sorted(name for name, module in modules.items() if not getattr(module, "training", False))
    return None if "" in frozen else frozen

"""Finding the hooks of a run that are the user's own code."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

from lightning_mcdu.object_graph import get_package
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.namespaces import Trainer

_LIBRARY_PACKAGES = ("lightning", "pytorch_lightning", "lightning_mcdu")

type HookKey = tuple[int, int]  # sorts in the order of the calls


class HookCall(NamedTuple):
    """A hook with the arguments that the Trainer gave it."""

    owner: object
    name: str
    call: Callable[..., object]


def list_user_hooks(trainer: Trainer, names: tuple[str, ...]) -> Iterator[tuple[HookKey, object, str]]:
    """Yield the user's hooks with their owners. Lightning's ``on_validation_model_eval`` calls the user's ``train``."""
    module = trainer.lightning_module
    has_own_modes = any(
        (type(each).train, type(each).eval) != (nn.Module.train, nn.Module.eval) for each in module.modules()
    )
    for name_index, name in enumerate(names):
        for owner_index, owner in enumerate((*internals.get_callbacks(trainer), module)):
            hook = getattr(owner, name, None)
            if hook and (_is_user_code(hook) or (name == "on_validation_model_eval" and has_own_modes)):
                yield (name_index, owner_index), owner, name


def _is_user_code(hook: object) -> bool:
    return get_package(getattr(hook, "__module__", "")) not in _LIBRARY_PACKAGES

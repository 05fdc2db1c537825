"""Support for both ``lightning.pytorch`` and ``pytorch_lightning``, whose classes are distinct."""

import sys
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

from lightning_mcdu.object_graph import LIGHTNING_PACKAGES

__all__ = ["Callback", "LightningModule", "Trainer", "get_classes"]

# Importing a namespace redirects all of Lightning's messages to its logger. They stay with the one that the user has.
_log = rank_zero.log if "pytorch_lightning" in sys.modules else None

import lightning.pytorch as pl  # noqa: E402
from lightning.pytorch import LightningModule, Trainer  # noqa: E402

if TYPE_CHECKING:
    Callback = pl.Callback
else:
    _log = _log or rank_zero.log
    import pytorch_lightning

    rank_zero.log = _log

    class Callback(pl.Callback, pytorch_lightning.Callback):
        """A base class that the Trainer and the CLI of either namespace accept."""


def get_classes(subpackage: str, *names: str) -> tuple[type, ...]:
    """Return the classes ``names`` of ``subpackage`` in both namespaces, omitting those that this version lacks."""
    modules = (sys.modules[f"{namespace}.{subpackage}"] for namespace in LIGHTNING_PACKAGES)
    return tuple(getattr(module, name) for module in modules for name in names if hasattr(module, name))

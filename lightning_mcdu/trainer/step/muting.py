"""Keeping the callback's own calls of a module from the Trainer, its loggers and its optimizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

from lightning.pytorch.loggers.logger import DummyLogger

from lightning_mcdu.batch_tree import map_leaves
from lightning_mcdu.patching import patch_attributes
from lightning_mcdu.trainer.namespaces import LightningModule, Trainer
from lightning_mcdu.trainer.side_effects.stubs import NullObject
from lightning_mcdu.trainer.step.hooks import ForwardHooks
from lightning_mcdu.trainer.step.recorder import StopStep

LOGGING_METHODS = ("log", "log_dict")
_LOCATION_NAMES = frozenset(("name", "version", "root_dir", "log_dir", "save_dir"))


class _MutedLogger(DummyLogger):
    """Has the name and the directories of ``logger``, and writes nothing."""

    def __init__(self, logger: object) -> None:
        super().__init__()
        self._logger = logger

    @override
    def __getattribute__(self, name: str) -> Any:
        return getattr(self._logger, name) if name in _LOCATION_NAMES else super().__getattribute__(name)


@contextmanager
def mute_module(trainer: Trainer, hooks: ForwardHooks, waits_for_ranks: bool) -> Iterator[None]:
    """Whatever calls the module meanwhile logs and saves nothing, and steps no optimizer.

    Args:
        waits_for_ranks: Whether all ranks make the same calls. If not, Lightning's collectives see only this rank.
    """

    def stop_step(*_: Any, **__: Any) -> None:
        raise StopStep

    def make_getter(count: int) -> Callable[..., Any]:
        return lambda *_, **__: NullObject() if count == 1 else [NullObject()] * count

    def gather_this_rank(data: Any, *_: Any, **__: Any) -> Any:
        return map_leaves(data, lambda _, leaf: leaf[None]) if trainer.world_size > 1 else data

    module: LightningModule = trainer.lightning_module
    methods: dict[str, object] = dict.fromkeys(
        (*LOGGING_METHODS, "print", "toggle_optimizer", "untoggle_optimizer"), _do_nothing
    )
    methods["manual_backward"] = stop_step
    methods["optimizers"] = make_getter(len(trainer.optimizers))
    methods["lr_schedulers"] = make_getter(len(trainer.lr_scheduler_configs))
    collectives: dict[str, object] = {}
    if not waits_for_ranks:
        methods["all_gather"] = gather_this_rank
        collectives = {"barrier": _do_nothing, "broadcast": _return_object}
    loggers, should_stop = trainer.loggers, trainer.should_stop
    trainer.loggers = list(map(_MutedLogger, loggers))
    try:
        with (
            patch_attributes(module, **methods),
            patch_attributes(trainer, save_checkpoint=_do_nothing),
            patch_attributes(trainer.strategy, **collectives),
            hooks.mute(),
        ):
            yield
    finally:
        trainer.loggers, trainer.should_stop = loggers, should_stop


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _return_object(obj: object, src: int = 0) -> object:
    return obj

"""The private and untyped names of Lightning and torch that the callback needs. A test fails when one moves."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_mcdu.trainer.namespaces import Trainer, get_classes

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def get_callbacks(trainer: Trainer) -> list[Any]:
    """Return the Trainer's callbacks."""
    return list(vars(trainer)["callbacks"])


def get_fast_dev_run(trainer: Trainer) -> int:
    """Return the number of batches of ``fast_dev_run``, or 0 if it is off."""
    return int(vars(trainer)["fast_dev_run"])


def get_data_hook_owners(trainer: Trainer) -> list[Any]:
    """Return the datamodule, if there is one, and the module, in the order in which their data hooks apply."""
    return [owner for owner in (vars(trainer)["datamodule"], trainer.lightning_module) if owner is not None]


def get_known_validation_loader(trainer: Trainer) -> Any:
    """Return the first validation dataloader of ``fit``, or ``None`` if ``val_dataloader`` is yet to run."""
    for loader, _ in get_loaders_by_name(trainer, "val").values():
        return loader
    given = trainer.fit_loop.epoch_loop.val_loop._data_source
    loaders: Any = None if given.is_module() else given.instance
    while isinstance(loaders, Mapping | list | tuple) and loaders:
        loaders = next(iter(loaders.values() if isinstance(loaders, Mapping) else loaders))
    return loaders if isinstance(loaders, DataLoader) else None


def get_loaders_by_name(trainer: Trainer, role: str) -> dict[str, tuple[Any, float]]:
    """Return the dataloaders of "val", "test" or "predict" with their numbers of batches, once they are set up.

    Loaders that are zipped together count as one.
    """
    val_loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    loop: Any = {"val": val_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}[role]
    combined = loop._combined_loader
    if combined is None:
        return {}
    if combined._mode != "sequential":
        return {role: (iter(()) if trainer.evaluating or trainer.sanity_checking else combined, float("inf"))}
    loaders = list(zip(map(_remove_index_wrapper, combined.flattened), loop.max_batches, strict=True))
    if len(loaders) == 1:
        return {role: loaders[0]}
    given = combined.iterables
    keys = given if isinstance(given, Mapping) and len(given) == len(loaders) else range(len(loaders))
    return {f"{role}_{key}": loader for key, loader in zip(keys, loaders, strict=True)}


def _remove_index_wrapper(loader: Any) -> Any:
    """Return a copy of ``loader`` without the batch-sampler wrapper by which ``predict`` records indices."""
    inner = getattr(getattr(loader, "batch_sampler", None), "_batch_sampler", None)
    if inner is None:
        return loader
    plain = copy.copy(loader)
    vars(plain)["batch_sampler"] = inner
    return plain


def get_running_hook(module: Any) -> str | None:
    """Return the name of the hook or step that the Trainer is calling."""
    name: str | None = module._current_fx_name
    return name


def has_prefetched(trainer: Trainer) -> bool:
    """Return whether the running loop has fetched a batch before its first hook."""
    loop = trainer._active_loop
    return bool(loop and getattr(loop._data_fetcher, "batches", None))


def overrides_hook(owner: object, method: str) -> bool:
    """Return whether a module or datamodule has a step or hook of its own, in either of Lightning's namespaces."""
    return not str(getattr(getattr(owner, method), "__module__", "")).endswith((".core.module", ".core.hooks"))


def restore_modes(trainer: Trainer) -> None:
    """Undo the ``eval()`` of an evaluation loop that an error cut short. Lightning's next ``fit`` would train in it."""
    if (trainer.evaluating or trainer.sanity_checking) and not trainer.lightning_module.training:
        trainer._evaluation_loop._module_mode.restore(trainer.lightning_module)


@contextmanager
def swap_in_averaged_weights(trainer: Trainer) -> Iterator[None]:
    """Swap in the weights of Lightning's ``WeightAveraging``, as it does for a validation."""
    with ExitStack() as stack:
        for callback in get_callbacks(trainer):
            if isinstance(callback, get_classes("callbacks", "WeightAveraging")):
                swap_weights = partial(callback._swap_models, trainer.lightning_module)  # type: ignore[attr-defined]
                swap_weights()
                stack.callback(swap_weights)
        yield


def prepare_batch(trainer: Trainer, batch: Any, dataloader_idx: int) -> Any:
    """Apply the precision plugin and the three transfer hooks to ``batch``, as the evaluation loop does."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def has_transfer_hooks(trainer: Trainer) -> bool:
    """Return whether the user's code may change a batch between the loader and the step."""
    return any(overrides_hook(owner, name) for owner in get_data_hook_owners(trainer) for name in TRANSFER_HOOKS)


def get_logged_step(trainer: Trainer) -> int:
    """Return the step at which the last epoch-end scalars were logged. Users may set it by logging "step"."""
    for meta in (metric.meta for metric in (trainer._results or {}).values()):
        suffixed = meta.on_step or (meta.add_dataloader_idx and meta.dataloader_idx is not None)
        if meta.name == "step" and meta.on_epoch and meta.logger and not suffixed:
            return int(trainer.logged_metrics["step"])
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped - trainer.training)


def replace_metrics(trainer: Trainer, old: Iterable[str], new: Mapping[str, Tensor]) -> None:
    """Update ``callback_metrics``, which monitors read, and ``logged_metrics``.

    Reading those properties would compute the user's own metrics, before the module's hook has run.
    """
    for metrics in (trainer._logger_connector._callback_metrics, trainer._logger_connector._logged_metrics):
        for key in old:
            metrics.pop(key, None)
        metrics.update(new)


def add_evaluation_outputs(trainer: Trainer, metrics: Mapping[str, Tensor]) -> list[Any]:
    """Add to what the running validation or test loop is about to log and to return, and return those dicts.

    ``log_dict`` does the same, but is many times slower: it keeps a ``Metric`` for each key.
    """
    for outputs in trainer._evaluation_loop._logged_outputs:
        outputs.update(metrics)
    return list(trainer._evaluation_loop._logged_outputs)


def get_logger_prefix(logger: Any) -> str:
    """Return the prefix that ``logger`` adds to the key of each scalar."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""

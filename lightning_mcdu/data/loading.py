"""Load batches from datasets and streams in which some samples may be unreadable."""

import inspect
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from lightning_mcdu.batch_tree import walk_tree
from lightning_mcdu.data.internals import set_worker_dataset
from lightning_mcdu.data.isolation import copy_state
from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.rng import preserve_rng

UnreadableHandler = Callable[[int, str], None]  # takes the index of an unreadable sample and the cause

_MAX_CONSECUTIVE_FAILURES = 100  # a stream with more is considered broken

_log = logging.getLogger(__name__)


def get_loader_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the keywords with which another ``DataLoader`` reads and collates samples as ``loader`` does."""
    names = ("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    return {name: getattr(loader, name) for name in names}


def fetch_samples(dataset: Any, positions: list[int]) -> Any:
    """Return what a ``DataLoader`` would pass to its ``collate_fn``."""
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(positions) if fetch_all else [dataset[position] for position in positions]


def log_unreadable(index: int, cause: str) -> None:
    """Log an unreadable sample of a trial read. The user is warned about it when its dataset is scored."""
    _log.debug("Sample %d is unreadable (%s).", index, cause)


def read_isolated_samples(dataset: Any, positions: Iterable[int]) -> list[Any]:
    """Read samples from a copy of ``dataset``, with a fixed seed. An unreadable sample is ``None``."""
    isolated = copy_state(dataset, {})
    samples = []
    with preserve_rng(dataset, 0):
        for position in positions:
            try:
                samples.append(isolated[position])
            except Exception as error:
                log_unreadable(position, describe_error(error))
                samples.append(None)
    return samples


def load_readable_batches(
    dataset: Any, batches: Iterable[list[int]], options: Mapping[str, Any], may_split: bool
) -> Iterable[tuple[list[Any], dict[int, str]]]:
    """Yield the ``collate_parts`` of each batch without its unreadable samples, and their causes by position."""
    options = _wrap_options(dataset, options, partial(_collate_fetched, may_split))
    return DataLoader(_SkippingDataset(dataset), batch_sampler=batches, **options)


def load_readable_stream(loader: DataLoader[Any], on_unreadable: UnreadableHandler) -> Iterator[Any]:
    """Yield the batches of a loader over an ``IterableDataset``, without the unreadable samples.

    ``on_unreadable`` receives their positions in the stream, which count all samples, before their batch is yielded.
    """
    options = _wrap_options(loader.dataset, get_loader_options(loader), _collate_streamed)
    skipping = DataLoader(_SkippingStream(loader.dataset), loader.batch_size, drop_last=loader.drop_last, **options)
    offset = 0
    for batch, causes, item_count in skipping:
        for row, cause in causes.items():
            on_unreadable(offset + row, cause)
        offset += item_count
        if len(causes) < item_count:
            yield batch


@dataclass(eq=False)
class _SkippingDataset(Dataset[Any]):
    dataset: Any

    def __getitems__(self, positions: list[int]) -> tuple[Any, dict[int, str]]:
        causes = {}
        try:
            samples = fetch_samples(self.dataset, positions)
        except Exception:  # the cause is recorded for each sample that fails separately
            for position in positions:
                try:
                    fetch_samples(self.dataset, [position])
                except Exception as error:
                    causes[position] = describe_error(error)
            positions = [position for position in positions if position not in causes]
            samples = fetch_samples(self.dataset, positions) if positions else []
        if type(samples) is not list or len(samples) != len(positions):  # `__getitems__` returned a batch
            return samples, causes
        # By convention, a `collate_fn` drops these.
        causes |= {at: "no error, but is None" for at, sample in zip(positions, samples, strict=True) if sample is None}
        return [sample for sample in samples if sample is not None] or None, causes


@dataclass(eq=False)
class _SkippingStream(IterableDataset[Any]):
    """Yields ``(sample, None)``, or ``(None, cause)`` for an unreadable sample after which the stream can continue."""

    dataset: Any

    def __iter__(self) -> Iterator[tuple[Any, str | None]]:
        iterator = iter(self.dataset)
        errors: list[Exception] = []  # since the last readable sample
        for position in count():
            try:
                sample = next(iterator)
            except StopIteration:
                # Only a declared length distinguishes an unreadable last sample from a stream that the error ended.
                if errors and not (isinstance(self.dataset, Sized) and len(self.dataset) == position):
                    raise errors[0] from errors[0].__cause__
                return
            except Exception as error:
                if len(errors) == _MAX_CONSECUTIVE_FAILURES or _has_terminated_generator(error):
                    raise
                errors.append(error)
                yield None, describe_error(error)
            else:
                errors.clear()
                yield sample, None


def _has_terminated_generator(error: Exception) -> bool:
    """Return whether ``error`` propagated through a generator, whose remaining samples are then lost."""
    _, *frames = traceback.walk_tb(error.__traceback__)  # the first frame caught the error
    return any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame, _ in frames)


def _wrap_options(dataset: Any, options: Mapping[str, Any], collate: Callable[..., Any]) -> dict[str, Any]:
    """Adapt the loader options for ``dataset`` to a wrapper around it."""
    return {
        **options,
        "collate_fn": partial(collate, options.get("collate_fn", default_collate)),
        "worker_init_fn": partial(_initialize_worker, dataset, options.get("worker_init_fn")),
    }


def _collate_fetched(
    may_split: bool, collate_fn: Callable[[Any], Any], fetched: Any
) -> tuple[list[Any], dict[int, str]]:
    samples, causes = fetched
    return [] if samples is None else collate_parts(may_split, collate_fn, samples), causes


def collate_parts(may_split: bool, collate_fn: Callable[[Any], Any], samples: Any) -> list[Any]:
    """Return one batch or, with ``may_split``, one for each sample if ``default_collate`` cannot stack them."""
    try:
        return [collate_fn(samples)]
    except RuntimeError as error:
        if not may_split or collate_fn is not default_collate:
            raise
        if len({_get_shapes(sample, list) for sample in samples}) > 1:
            raise MCDropoutError(
                "The samples hold lists of unequal length, which cannot be collated. Convert them to tensors, or pass "
                "`DataLoader(dataset, batch_size, collate_fn=...)` with the function that pads them in training."
            ) from error
        if len({_get_shapes(sample, Tensor | np.ndarray) for sample in samples}) == 1:
            raise
        return [collate_fn([sample]) for sample in samples]


def _get_shapes(sample: Any, node_type: Any) -> tuple[Any, ...]:
    """Return the shape of each array or the length of each list in ``sample`` that is of ``node_type``."""
    nodes = (node for _, node, _ in walk_tree(sample) if isinstance(node, node_type))
    return tuple(len(node) if isinstance(node, list) else tuple(node.shape) for node in nodes)


def _collate_streamed(collate_fn: Callable[[Any], Any], items: list[Any]) -> tuple[Any, dict[int, str], int]:
    samples = [sample for sample, cause in items if cause is None]
    causes = {row: cause for row, (_, cause) in enumerate(items) if cause is not None}
    return collate_fn(samples) if samples else None, causes, len(items)


def _initialize_worker(dataset: Any, worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    set_worker_dataset(dataset)  # the user's code expects its own dataset there, to seed transforms or open files
    if worker_init_fn:
        worker_init_fn(worker_id)

"""Convert the data that users pass, such as a tensor, a dataset or a loader, to a ``Source``."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice
from numbers import Number
from os import PathLike
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from lightning_mcdu.batch_tree import get_leaves, get_tensors
from lightning_mcdu.data.collation import Collation, detect_collation
from lightning_mcdu.data.internals import is_standard_batch_sampler, is_standard_loader, is_stateful_loader
from lightning_mcdu.data.isolation import copy_state
from lightning_mcdu.data.loading import get_loader_options, read_isolated_samples
from lightning_mcdu.data.sources import Source, split_positions
from lightning_mcdu.data.views import Pool, get_root_dataset
from lightning_mcdu.data.wrappers import find_wrapped_loader, is_transparent_wrapper
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.rng import preserve_rng, seed_rngs

Data = Tensor | Dataset[Any] | Pool | Iterable[Any] | Callable[[], Any]

_DEFAULT_BATCH_SIZE = 32
_SMALL_SAMPLE_BATCH_SIZE = 256
_MAX_SMALL_SAMPLE_NUMEL = 1024
_TRIAL_BATCH_SIZE = 2
_SEARCH_LIMIT = 4  # batches, and samples of each, that are searched for a readable sample
# By loader, and by whether any of the batches that were drawn has several samples:
_COLLATION_CACHE: WeakKeyDictionary[DataLoader[Any], dict[bool, Collation]] = WeakKeyDictionary()

_log = logging.getLogger(__name__)


def resolve_data(data: Data | None, seed: int) -> Any:
    """Return ``data()`` if ``data`` is a factory function, and otherwise ``data``."""
    if callable(data) and not isinstance(data, Dataset | Iterable):
        with seed_rngs(seed):
            return data()
    return data


def open_source(data: Data, batch_size: int | None, seed: int, like: Source | None = None) -> Source:
    """Open any supported type of data.

    Args:
        data: A tensor, array, dataset, pool, loader, list of samples or iterable of batches, or a factory of one.
        batch_size: For data that is not batched yet.
        seed: For a factory and for a loader's sampler.
        like: The source whose batch size, ``collate_fn`` and workers a dataset without a loader inherits.

    Raises:
        TypeError: If ``data`` is of an unsupported type.
        MCDropoutError: If it is a data frame or a sparse matrix.
    """
    data = resolve_data(data, seed)
    if isinstance(data, Pool):
        data = data.unlabelled
    if isinstance(data, DataLoader):
        return open_loader(data, seed)
    reject_table(data)
    options = dict(like.options) if like and not isinstance(data, Tensor) else {}
    batch_size = batch_size or (like and like.batch_size) or _choose_batch_size(data)
    if isinstance(data, IterableDataset):
        # Several workers would each repeat a stream that does not shard itself, and interleave one that does.
        options["num_workers"] = min(1, options.get("num_workers", 0))
        return Source(DataLoader(data, batch_size, **options))
    if isinstance(data, np.ndarray):
        data = torch.from_numpy(data)
    if isinstance(data, Mapping | str) or (isinstance(data, tuple) and all(isinstance(x, Tensor) for x in data)):
        raise TypeError(
            f"Expected a tensor, a Dataset or an iterable of batches; got a {type(data).__name__}. If it is one batch, "
            "pass `[batch]`; for tensors of inputs and labels, `TensorDataset(inputs, labels)`."
        )
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if collate_graphs := _find_graph_collate_fn(data):
        if options.get("collate_fn", default_collate) is default_collate:
            options["collate_fn"] = collate_graphs
    elif isinstance(data, list | tuple):
        is_indexed = _is_sample_list(data, like)
    if is_indexed and like and not _accepts_samples(options.get("collate_fn", default_collate), data):
        del options["collate_fn"]
    if is_indexed:
        source = Source(data, split_positions(np.arange(len(data)), batch_size), batch_size, options, may_split=True)
        return _adapt_to_collation(source, detect_collation(source))
    if not isinstance(data, Iterable):
        raise TypeError(f"Expected a tensor, a Dataset or an iterable of batches; got a {type(data).__name__}.")
    if (loader := find_wrapped_loader(data)) is not None:
        source = _draw_batches(loader, seed, math.inf)
        if is_transparent_wrapper(data, loader, source):
            return open_loader(loader, seed)
    return Source(data)


def open_loader(loader: Any, seed: int, limit: float = math.inf) -> Source:
    """Open the first ``limit`` batches of a ``DataLoader``. Any other iterable is opened as a stream."""
    source = _draw_batches(loader, seed, limit).take_batches(limit)
    if not source.batches:
        return source
    collations = _COLLATION_CACHE.setdefault(loader, {})
    can_sort = any(len(batch) > 1 for batch in source.batches)
    if can_sort not in collations:
        collations[can_sort] = detect_collation(source)
    return _adapt_to_collation(source, collations[can_sort])


def reject_table(data: object) -> None:
    """Raise for a data frame or a sparse matrix, whose ``__getitem__`` does not return samples."""
    for method in ("to_numpy", "toarray"):
        if hasattr(type(data), method) and not isinstance(data, Dataset):
            raise MCDropoutError(
                f"A {type(data).__name__} cannot be loaded in batches. Pass a tensor of the model's inputs, such as "
                f"`torch.tensor(data.{method}(), dtype=torch.float32)`, or a `Dataset` or `DataLoader` of its rows."
            )


def _find_graph_collate_fn(data: Any) -> Callable[[Any], Any] | None:
    """Return PyTorch Geometric's collate function if ``data`` is a dataset or a list of single graphs."""
    if (geometric := sys.modules.get("torch_geometric.data")) is None:
        return None
    root = get_root_dataset(data)
    first = root[0] if isinstance(root, list | tuple) and root else None
    is_graph = isinstance(first, geometric.Data | geometric.HeteroData) and not isinstance(first, geometric.Batch)
    return geometric.Batch.from_data_list if is_graph or isinstance(root, geometric.Dataset) else None


def _accepts_samples(collate_fn: Callable[[Any], Any], dataset: Any) -> bool:
    """Return false if ``dataset`` has bare tensors that ``collate_fn`` unpacks, as it does (input, target) pairs."""
    if collate_fn is default_collate or not len(dataset):
        return True
    [sample] = read_isolated_samples(dataset, [0])
    if not isinstance(sample, Tensor):
        return True
    try:
        tensors = get_tensors(collate_fn([sample.clone() for _ in range(_TRIAL_BATCH_SIZE)]))
    except Exception as error:
        _log.debug("The inherited `collate_fn` does not accept bare tensors: %r", error)
        return False
    return not tensors or any(each.ndim >= sample.ndim or each.shape[:1] == (_TRIAL_BATCH_SIZE,) for each in tensors)


def _is_sample_list(items: Sequence[Any], like: Source | None) -> bool:
    """Return whether ``items`` are samples, not batches: they contain a scalar, or resemble the samples of ``like``."""
    if not items or hasattr(item := items[0], "num_graphs"):  # a batch of graphs contains their count as a scalar
        return False
    is_container = isinstance(item, Mapping | tuple | list)
    array = _find_first_array(item)
    # Next to tensors, a list of numbers is a column of a batch. Without any, it is a sample's tokens or features.
    values: Iterable[Any] = get_leaves(item)
    if is_container and array is not None:
        values = item.values() if isinstance(item, Mapping) else item
    if any(isinstance(value, Number | str | PathLike) or getattr(value, "ndim", None) == 0 for value in values):
        return True
    reference = _read_reference_sample(like) if like and like.batches else None
    if reference is None or getattr(array, "ndim", None) != getattr(_find_first_array(reference), "ndim", None):
        return False
    # Objects such as graphs are concatenated along axis 0, so only the type distinguishes a batch from a sample.
    return array is not None if is_container or item is array else type(item) is type(reference)


def _find_first_array(sample: Any) -> Any:
    return next((leaf for leaf in get_leaves(sample) if isinstance(leaf, Tensor | np.ndarray)), None)


def _read_reference_sample(source: Source) -> Any:
    """Return the first readable sample of ``source``, or ``None``."""
    for batch in (source.batches or ())[:_SEARCH_LIMIT]:
        for sample in read_isolated_samples(source.data, batch[:_SEARCH_LIMIT].tolist()):
            if sample is not None:
                return sample
    return None


def _draw_batches(loader: Any, seed: int, limit: float) -> Source:
    """Draw the positions of each batch once, without advancing the loader's sampler."""
    if not (is_standard_loader(loader) or is_stateful_loader(loader)):
        return Source(loader)
    dataset = loader.dataset
    options = get_loader_options(loader)
    if isinstance(dataset, IterableDataset) or loader.batch_sampler is None:
        # A new loader, since iterating one with persistent workers resets its other iterators.
        sampler = None if isinstance(dataset, IterableDataset) else loader.sampler
        stream = DataLoader(dataset, loader.batch_size, sampler=sampler, drop_last=loader.drop_last, **options)
        return Source(stream, None, loader.batch_size, options if loader.batch_size else {})
    batch_sampler = loader.batch_sampler
    is_standard = is_standard_batch_sampler(batch_sampler)
    # `type` would give the class of an OrderRecorder's proxy.
    sampler_type = batch_sampler.sampler.__class__ if is_standard else None
    if sampler_type is SequentialSampler and not batch_sampler.drop_last:
        batches = split_positions(np.arange(len(batch_sampler.sampler)), batch_sampler.batch_size)
    else:
        with preserve_rng(batch_sampler, seed):
            isolated = copy_state(batch_sampler, {id(dataset): dataset}, is_sampler=True)
            batches = [np.array(batch) for batch in islice(isolated, None if limit == math.inf else int(limit))]
        if not all(batch.ndim == 1 and batch.dtype.kind in "iu" for batch in batches):  # the keys are not integers
            return Source(loader)
    is_sequential = sampler_type is SequentialSampler
    if sampler_type is DistributedSampler:
        is_sequential = not batch_sampler.sampler.shuffle
    is_predictable = is_sequential and loader.in_order and not is_stateful_loader(loader)  # which may resume mid-epoch
    batches = [batch.astype(np.int64, copy=False) for batch in batches]
    return Source(dataset, batches, batch_sampler.batch_size if is_standard else None, options, is_predictable)


def _adapt_to_collation(source: Source, collation: Collation) -> Source:
    """Reduce the batch size if the order of the rows is unknown, or if they could be confused with time steps."""
    source = replace(source, time_first=collation.time_steps is not None, is_stacked=collation.stacks)
    size = source.batch_size or 0
    if collation.sorts:
        return replace(source, batch_size=1).rebatch(source.batches or [])
    if size == collation.time_steps and size > 1:
        return replace(source, batch_size=size - 1).rebatch(source.batches or [])
    return source


def _choose_batch_size(data: Any) -> int:
    root = get_root_dataset(data)
    inputs = root.tensors[0] if isinstance(root, TensorDataset) else root
    if (
        isinstance(inputs, Tensor)
        and inputs.is_floating_point()
        and inputs.shape[1:].numel() <= _MAX_SMALL_SAMPLE_NUMEL
    ):
        return _SMALL_SAMPLE_BATCH_SIZE
    return _DEFAULT_BATCH_SIZE

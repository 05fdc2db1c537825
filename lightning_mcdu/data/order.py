"""Record the positions that a loader's sampler yields to the Trainer, so that the Trainer's batches can be scored."""

import copy
import operator
from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from lightning_mcdu.data.internals import is_called_by_trainer, is_standard_loader, set_sampler
from lightning_mcdu.data.opening import open_loader
from lightning_mcdu.data.views import Positions
from lightning_mcdu.errors import MCDropoutError


class OrderRecorder:
    """Replaces a loader's sampler with a proxy until ``remove``, and records the Trainer's latest iteration.

    Other iterations, such as a callback's ``next(iter(loader))``, are not recorded.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._batch_sampler = cast(BatchSampler, loader.batch_sampler)
        self._sampler: Iterable[Any] = self._batch_sampler.sampler
        self._recorded: list[int] | None = None
        self._proxy = _SamplerProxy(self._sampler, self)
        self._replace_sampler(self._sampler, self._proxy)

    @classmethod
    def attach(cls, loader: Any) -> OrderRecorder | None:
        """Return the loader's only recorder, or ``None`` if its sampler does not determine the rows of its batches."""
        if not (is_standard_loader(loader) and type(loader.batch_sampler) is BatchSampler and loader.in_order):
            return None
        sampler = loader.batch_sampler.sampler
        if type(sampler) is _SamplerProxy:
            return sampler._order_recorder
        if not isinstance(sampler, Sized):
            return None
        source = open_loader(loader, seed=0, limit=1)  # its batch size is 1 if `collate_fn` sorts
        return cls(loader) if source.batches and source.batch_size == loader.batch_sampler.batch_size else None

    def can_record_loop(self, prefetched: bool = False) -> bool:
        """Return whether the loop that is starting is recorded from its first batch. This changes no state.

        The first loop is not if it drew from the sampler before the recorder was attached, as it does with workers.

        Args:
            prefetched: Whether the Trainer has already fetched a batch, as it does if any loader has no length.
        """
        is_attached = self._batch_sampler.sampler is self._proxy
        return is_attached and (self._recorded is not None or not (self._loader.num_workers or prefetched))

    def get_positions(self, batch_index: int) -> Positions:
        """Return the positions of batch ``batch_index``, which the Trainer has fetched in this loop."""
        size = self._batch_sampler.batch_size
        positions = (self._recorded or [])[batch_index * size : (batch_index + 1) * size]
        if not positions:
            raise MCDropoutError(f"The samples of batch {batch_index} are unknown. Pass `shuffle=False`.")
        return np.array(positions, dtype=np.int64)

    def remove(self) -> None:
        """Restore the loader's sampler."""
        self._replace_sampler(self._proxy, self._sampler)

    def _replace_sampler(self, old: object, new: object) -> None:
        # In both, or Lightning would find two samplers and call `set_epoch` twice.
        for owner in (self._loader, self._batch_sampler):
            if owner.sampler is old:
                set_sampler(owner, new)

    def _iterate_sampler(self) -> Iterator[Any]:
        iterator = iter(self._sampler)
        if not is_called_by_trainer():
            return iterator
        self._recorded = []
        return _record_positions(iterator, self._recorded)


def _record_positions(iterator: Iterator[Any], recorded: list[int]) -> Iterator[Any]:
    for position in iterator:
        recorded.append(int(position))
        yield position


class _SamplerProxy:
    """Equivalent to the sampler except under ``type`` and ``is``. Copying or pickling it gives the sampler's copy."""

    _wrapped_sampler: Any
    _order_recorder: OrderRecorder

    def __init__(self, sampler: Iterable[Any], recorder: OrderRecorder) -> None:
        vars(self).update(_wrapped_sampler=sampler, _order_recorder=recorder)

    def __iter__(self) -> Iterator[Any]:
        return self._order_recorder._iterate_sampler()

    def __len__(self) -> int:
        return len(self._wrapped_sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped_sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped_sampler, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped_sampler)

    def __copy__(self) -> Any:
        return copy.copy(self._wrapped_sampler)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ([self._wrapped_sampler], 0)

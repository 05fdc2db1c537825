"""Finding a run's pool, and keeping an ``ActivePool`` across checkpoints."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from torch.utils.data import IterableDataset

from lightning_mcdu.active import ActivePool, PoolView
from lightning_mcdu.data.fingerprint import compute_sample_fingerprints
from lightning_mcdu.data.opening import Data, resolve_data
from lightning_mcdu.data.sharding import Ranks
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.scoring.settings import check_name
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.namespaces import Trainer


def check_datasets(pool: Data | None, probes: Mapping[str, Data] | None) -> dict[str, Data]:
    """Raise for data that cannot be iterated at every validation, and return the probes as a dict."""
    if pool is not None:
        _check_reusable("pool", pool)
    if not isinstance(probes, Mapping | None):
        raise TypeError(f"`probes` must map names to data, as in {{'ood': dataset}}; got a {type(probes).__name__}.")
    for name, data in (probes or {}).items():
        if check_name("probes", name) in ("val", "test", "predict", "pool"):
            raise MCDropoutError(f"The probe {name!r} has the name of another set. Rename it in `probes`.")
        _check_reusable(f"probes[{name!r}]", data)
    return dict(probes or {})


def _check_reusable(name: str, data: object) -> None:
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise TypeError(f"`{name}` is an iterator, which one epoch exhausts. Pass a function that returns it.")
    if isinstance(data, str | Mapping) or not (
        callable(data) or isinstance(data, ActivePool) or hasattr(data, "__getitem__") or hasattr(data, "__iter__")
    ):
        raise TypeError(f"`{name}` must be a Dataset, a DataLoader or a function that returns one; got {data!r:.80}.")


class PoolFinder:
    """Finds a run's pool and, if an ``ActivePool`` is behind it, saves and restores which samples are labelled."""

    def __init__(self, pool: Data | None, seed: int) -> None:
        self._pool = pool
        self._seed = seed
        self._active_pool: ActivePool | None = None
        self._pending_state: dict[str, Any] | None = None  # from a checkpoint, until the pool can be reached
        self._fingerprint_cache: dict[str, list[str | None]] = {}  # of single samples, by their pool's fingerprint

    def _get_pool_or_hook(self, trainer: Trainer) -> Data | None:
        hooks = (getattr(owner, "pool_dataloader", None) for owner in internals.get_data_hook_owners(trainer))
        return next(filter(None, hooks), None) if self._pool is None else self._pool

    def has_pool(self, trainer: Trainer) -> bool:
        """Return whether there is a pool, or a function that may return one."""
        return self._get_pool_or_hook(trainer) is not None

    def find_pool(self, trainer: Trainer) -> Data | None:
        """Return the current pool: the one given, or the result of the datamodule's or module's ``pool_dataloader``."""
        pool: Data | None = resolve_data(self._get_pool_or_hook(trainer), self._seed)
        view = pool if isinstance(pool, ActivePool | PoolView) else getattr(pool, "dataset", None)
        found = view.pool if isinstance(view, PoolView) else view
        self._active_pool = found if isinstance(found, ActivePool) else None
        self.load_state_dict(self._pending_state)
        return pool

    def share_labels(self, ranks: Ranks) -> None:
        """Give the pool the labels that any rank has, since each must train on the same samples. All must call this."""
        pool = self._active_pool
        if ranks.size == 1:
            return

        def gather_labelled() -> list[list[int]]:
            states = ranks.gather(pool and pool.state_dict())
            return [each["labelled"] for each in states if pool and each and each["fingerprint"] == pool.fingerprint]

        labelled = list(chain(*gather_labelled()))
        if pool:  # a project reads its directory instead
            pool.load_state_dict({"labelled": labelled, "fingerprint": pool.fingerprint})
        if len(counts := set(map(len, gather_labelled()))) > 1:
            raise MCDropoutError(
                f"The ranks have different numbers of labels, {sorted(counts)}. Put the project's directory on storage "
                "that they share."
            )

    def state_dict(self) -> dict[str, Any] | None:
        """Return the labelled samples of the ``ActivePool``, or ``None`` if there is none."""
        pool = self._active_pool
        if pool is None:
            return self._pending_state
        return pool.state_dict() | ({"samples": self._get_sample_fingerprints(pool)} if pool.ids is None else {})

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Add a checkpoint's labelled samples. Those labelled since it was written stay labelled."""
        pool = self._active_pool
        self._pending_state = None if pool else state
        if not (pool and state):
            return
        if state["fingerprint"] == pool.fingerprint or (pool.ids is None and self._may_match_pool(pool, state)):
            labelled = [*state["labelled"], *pool.labelled.indices]
            pool.load_state_dict({"labelled": labelled, "fingerprint": pool.fingerprint})
        elif pool.ids is None:  # a project reads its labels from its directory
            warnings.warn("The checkpoint's ActivePool is of other data; its labels were not restored.", stacklevel=2)

    def _may_match_pool(self, pool: ActivePool, state: dict[str, Any]) -> bool:
        """Return whether the fingerprints may differ only because a sample is unreadable now, or was when saved."""
        current = self._get_sample_fingerprints(pool)
        saved = state.get("samples", [None] * len(current))
        pairs = [pair for pair in zip(saved, current, strict=False) if None not in pair]
        is_in_range = max(state["labelled"], default=-1) < len(pool.labelled) + len(pool.unlabelled)
        has_unreadable = None in (*current, *state.get("samples", ()))
        if not is_in_range or not has_unreadable or any(old != new for old, new in pairs):
            return False
        if not pairs:
            warnings.warn(
                "The samples that identify the ActivePool's dataset are unreadable, so the checkpoint's labels "
                "were restored unchecked.",
                stacklevel=2,
            )
        return True

    def _get_sample_fingerprints(self, pool: ActivePool) -> list[str | None]:
        if pool.fingerprint not in self._fingerprint_cache:
            self._fingerprint_cache[pool.fingerprint] = compute_sample_fingerprints(pool.scoring_dataset)
        return self._fingerprint_cache[pool.fingerprint]

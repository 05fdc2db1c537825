"""The interface of an executor, and the arguments of its methods."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

from lightning_mcdu.rng import Keys
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.graph import ModuleCall
from lightning_mcdu.sampling.executors.runner import Batch, Runner
from lightning_mcdu.sampling.noise.interception import Draw, Handler, Interceptor
from lightning_mcdu.sampling.noise.masks import GROUP_SIZE, MaskLayout, SiteKey, Slots
from lightning_mcdu.sampling.outputs import Leaves


class ModelProfile(NamedTuple):
    """What one traced pass showed about a model."""

    adapter: ModelAdapter
    calls: list[ModuleCall]
    draws: list[Draw]
    layouts: Mapping[SiteKey, MaskLayout]  # empty unless every mask follows its sample
    is_separable: bool  # whether a sample's output is independent of the rest of the batch


class PassRequest(NamedTuple):
    """The passes and samples that an executor has to run, and the way to call the model on them."""

    runner: Runner
    batch: Batch
    rows: range  # of `batch`
    group: range  # the passes whose masks are stratified together
    positions: range  # the requested passes, as indices into `group`
    handlers: Mapping[Any, Handler]  # the replacement of each intercepted torch function

    @property
    def keys(self) -> Keys:
        """The mask key of each sample."""
        return self.batch.keys[self.rows.start : self.rows.stop]

    def make_interceptor(self, slots: Slots) -> Interceptor:
        """Return an interceptor for one call. ``slots`` assigns a sample and a pass to each row that the model sees."""
        return self.runner.make_interceptor(slots, self.handlers)

    def call_model(
        self, interceptor: Interceptor, repeats: int = 1, context: AbstractContextManager[object] | None = None
    ) -> Leaves:
        """Call the model once, inside ``context``, with each sample repeated ``repeats`` times along the batch axis."""
        return self.runner.call_model(self.batch, self.rows, interceptor, repeats, context)

    def run_pass(self, position: int) -> Leaves:
        """Return the leaves ``[samples, ...]`` of the pass at ``position``."""
        return self.call_model(self.make_interceptor(Slots(self.keys, self.group, position)))


class CallBudget(NamedTuple):
    """The memory that a call needs and may take, measured by its largest tensor."""

    prefix_bytes: float  # for one sample, before the first draw
    suffix_bytes: float  # for one sample and one pass, from the first draw on
    prefix_work_ratio: float  # the bytes that the prefix writes, over those that the suffix writes
    target_bytes: float
    max_bytes: float  # where a larger call saves work
    min_sample_count: int
    batch_size: int
    num_passes: int


class CallEstimate(NamedTuple):
    """The number of passes that an executor prefers in a call, and the largest tensors for one sample."""

    pass_count: float
    shared_bytes: float  # once for all passes
    bytes_per_pass: float


class Executor(Protocol):
    """A way to run several passes. Subclasses define ``name`` and ``run``, and are listed in ``registry.EXECUTORS``.

    An executor need not check that it suits a model: it is used only if it reproduces the loop's outputs in a trial,
    and is replaced by the loop if it raises later. A plan keeps it, so it must not refer to the model.
    """

    name: ClassVar[str]  # reported as `RunInfo.path`
    copies_rows: ClassVar[bool] = False  # whether the model may see a row for each pass of a sample
    shares_prefix: ClassVar[bool] = False  # whether the operations before the first draw run once for all passes
    max_pass_count: ClassVar[int] = GROUP_SIZE  # in one request, outside trials

    @classmethod
    def propose(cls, profile: ModelProfile) -> Iterable[Executor]:
        """Return the instances to verify for a model, best first."""
        return [cls()]

    @abstractmethod
    def run(self, request: PassRequest) -> Leaves:
        """Return each leaf of the model's output as ``[len(request.positions), len(request.rows), ...]``."""

    def estimate_call(self, budget: CallBudget) -> CallEstimate:
        """Return the preferred number of passes and their memory. By default, passes share no memory."""
        row_bytes = max(budget.prefix_bytes, budget.suffix_bytes)
        return CallEstimate(budget.target_bytes / (row_bytes * budget.min_sample_count), row_bytes, row_bytes)

    def get_prefix_end(self) -> float:
        """Return the ``ModuleCall.start`` from which modules must run, so that their outputs cannot be cached."""
        return math.inf

    def get_precomputed_sites(self) -> Collection[SiteKey]:
        """Return the sites whose masks ``run`` reads ahead of the model. They never get torch's native noise."""
        return ()

"""One call of the model, with the masks, the cached prefix and the state isolation that every executor needs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_mcdu.batch_tree import KeyPath, get_by_path, select_rows
from lightning_mcdu.record import Site
from lightning_mcdu.rng import Keys
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.executors.channels_last import make_channels_last_handlers
from lightning_mcdu.sampling.noise.handlers import HANDLERS
from lightning_mcdu.sampling.noise.interception import Handler, Interceptor, NoiseConfig
from lightning_mcdu.sampling.noise.masks import Masks, SiteKey, Slots
from lightning_mcdu.sampling.noise.native import NATIVE_HANDLERS, NativeMasks
from lightning_mcdu.sampling.outputs import Leaves
from lightning_mcdu.sampling.placeholders import reject_placeholders
from lightning_mcdu.sampling.prefix_cache import PrefixActivationCache, PrefixPlan, replay_prefix
from lightning_mcdu.sampling.state.modules import preserve_module_state


class Batch(NamedTuple):
    """The model's inputs for some samples."""

    inputs: Any
    keys: Keys  # `[samples]`; with the seed, they determine each sample's masks
    prefix: tuple[PrefixPlan, PrefixActivationCache] | None = None


@dataclass
class Runner:
    """Calls a model inside ``adapter.enable_noise``. The weights must not change during the runner's lifetime."""

    adapter: ModelAdapter
    noise_config: NoiseConfig
    masks: Masks
    is_stateful: bool  # whether a call changes the model
    output_ndims: Mapping[KeyPath, int]  # of each leaf of the output for several samples
    is_trial: bool = False
    fired_sites: dict[SiteKey, Site] = field(default_factory=dict)
    reached_site: bool = False  # whether a call without noise reached a site, as a rare branch may

    def __post_init__(self) -> None:
        self._enabled_config = replace(self.noise_config, flags=self.noise_config.flags | self.adapter.train_mode)
        self._disabled_config = replace(self.noise_config.disable_noise(), flags=self.adapter.train_mode)
        handlers = HANDLERS | NATIVE_HANDLERS if isinstance(self.masks, NativeMasks) else HANDLERS
        self._default_handlers = handlers
        self._channels_last_handlers = handlers | make_channels_last_handlers()

    def get_handlers(self, channels_last: bool) -> Mapping[Any, Handler]:
        """Return the replacement of each intercepted torch function."""
        return self._channels_last_handlers if channels_last else self._default_handlers

    def make_interceptor(self, slots: Slots, handlers: Mapping[Any, Handler]) -> Interceptor:
        """Return an interceptor for one call that supplies the masks of ``slots``."""
        return Interceptor(self.adapter.names_by_id, self._enabled_config, handlers, (self.masks, slots))

    def run_without_noise(self, batch: Batch, rows: range, channels_last: bool = False) -> Leaves:
        """Return the leaves ``[samples, ...]`` for ``rows`` of ``batch``, with dropout off."""
        interceptor = Interceptor(
            self.adapter.names_by_id, self._disabled_config, self.get_handlers(channels_last), None
        )
        leaves = self.call_model(batch, rows, interceptor)
        self.reached_site |= bool(interceptor.draws)
        return leaves

    def call_model(
        self,
        batch: Batch,
        rows: range,
        interceptor: Interceptor,
        repeats: int = 1,
        context: AbstractContextManager[object] | None = None,
    ) -> Leaves:
        """Call the model inside ``context`` on a copy of ``rows`` of ``batch``, each repeated ``repeats`` times."""
        adapter = self.adapter
        is_whole_batch = len(rows) == len(batch.keys) and repeats == 1
        row_indices = None if is_whole_batch else np.repeat(rows, repeats).tolist()
        select_inputs: Callable[[Any, int, list[int] | None], Any] = select_rows
        with ExitStack() as stack:
            if self.is_stateful:  # no pass may see the state that another one left in the model
                written = self.noise_config.written
                stack.enter_context(preserve_module_state(adapter.model, rewind=False, written=written))
                adapter.apply_noise_config(interceptor.noise_config, stack)
            if batch.prefix:
                replay = replay_prefix(adapter, *batch.prefix, rows, repeats, lambda: bool(interceptor.draws))
                scope = stack.enter_context(replay)
                if not batch.prefix[0].reads_inputs:
                    select_inputs = scope.replace_inputs
            inputs = select_inputs(batch.inputs, len(batch.keys), row_indices)
            if context:
                stack.enter_context(context)
            with interceptor:
                output = adapter.call(inputs)
        if batch.prefix:
            reject_placeholders(output)
        if interceptor.supply:
            self.fired_sites.update((draw.key, draw.site) for draw in interceptor.draws)
        leaves = []
        for path, ndim in self.output_ndims.items():
            leaf = get_by_path(output, path)
            is_squeezed = len(rows) == 1 and leaf.ndim == ndim - 1  # `squeeze()` drops the axis of a single sample
            leaves.append(leaf[None] if is_squeezed else leaf)
        return leaves

"""The one way to call a model: seeded, with the chosen noise enabled, and with its state restored afterwards."""

import copy
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_mcdu.patching import patch_attributes, wrap_method
from lightning_mcdu.rng import seed_rngs
from lightning_mcdu.sampling import torchscript
from lightning_mcdu.sampling.discovery.tracing import trace_call
from lightning_mcdu.sampling.internals import has_running_statistics, silence_vmap_fallbacks
from lightning_mcdu.sampling.noise import added
from lightning_mcdu.sampling.noise.interception import Draw, NoiseConfig, get_named_modules
from lightning_mcdu.sampling.sharded.checks import has_sharded_module
from lightning_mcdu.sampling.sharded.scope import check_callable
from lightning_mcdu.sampling.source_code import calls_dropout, may_write_weights
from lightning_mcdu.sampling.state.modules import ModuleState, TensorCopies, preserve_module_state
from lightning_mcdu.sampling.state.weights import InPlaceWatcher, WeightGuard


def get_model_device(model: nn.Module) -> torch.device:
    """Return the device on which ``model`` takes its inputs."""
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


class ModelAdapter:
    """A model and the function that calls it on a batch, for one state of the weights, such as one validation.

    Args:
        model: The module whose noise is enabled and whose state is restored.
        call: Takes a batch. Returns a tensor ``[samples, ...]``, or a tuple, list or mapping of such tensors.
        call_key: Distinguishes ``call`` from other functions that call this model, in the cache of plans.
        is_volatile: Whether the behaviour of ``call`` may change while the model does not, for example with the epoch.
        train_mode: The modules that are in train mode even with dropout off, as in the user's validation.
        external_state: The objects outside the model that ``call`` may change, which are restored with it.

    Raises:
        MCDropoutError: If ``model`` is sharded and not within ``serve_shards``.

    Example:
        >>> model = nn.Dropout().eval()
        >>> adapter = ModelAdapter(model, model, "example", is_volatile=False)
        >>> with adapter.enable_noise(NoiseConfig(flags=frozenset([""])), seed=0):
        ...     adapter.call(torch.ones(100)).unique()
        tensor([0., 2.])
        >>> model.training
        False
    """

    trace = trace_call
    caches_module_calls = False  # whether `CachingExecutor` is tried

    def __init__(
        self,
        model: nn.Module,
        call: Callable[[Any], Any],
        call_key: object,
        is_volatile: bool,
        train_mode: frozenset[str] = frozenset(),
        external_state: Collection[object] = (),
    ) -> None:
        self.model = model
        self.call = call
        self.is_volatile = is_volatile
        self.train_mode = train_mode
        self.device = get_model_device(model)
        self.modules = get_named_modules(model)
        if has_sharded_module(self.modules.values()):  # the slower check for other sharding precedes the trials
            check_callable(model)
        self.names_by_id = {id(module): name for name, module in self.modules.items()}
        self.last_draws: list[Draw] = []  # of the latest trace, even if it raised
        self._call_key = call_key
        self._external_state = external_state
        self._copies = TensorCopies()

    @property
    def added_dropout(self) -> dict[str, float]:
        """The rate of the dropout that is currently added before each layer."""
        return added.find_added_dropout(self.modules)

    @property
    def call_key(self) -> object:
        """Everything that distinguishes this way to call the model from others."""
        return self._call_key, self.train_mode, tuple(self.added_dropout.items())

    def copy_with_call(self, call: Callable[[Any], Any]) -> Self:
        """Return an adapter for the same model that uses ``call``."""
        adapter = copy.copy(self)
        adapter.call = call
        return adapter

    def copy_with_context(self, make_context: Callable[[], AbstractContextManager[object]]) -> Self:
        """Return an adapter for the same model that runs each call inside ``make_context()``."""

        def call(batch: Any) -> Any:
            with make_context():
                return self.call(batch)

        return self.copy_with_call(call)

    @contextmanager
    def enable_noise(self, noise_config: NoiseConfig, seed: int, trial: bool = False) -> Iterator[ModuleState]:
        """Seed the global generators and enable the noise. The generators and the model are restored on exit.

        Args:
            noise_config: The noise to enable.
            seed: The seed of torch's, NumPy's and Python's generators.
            trial: Whether it is still unknown which tensors a call writes to, so that all buffers are copied anew.

        Yields:
            The saved state of the modules.
        """
        if trial:
            self._copies = TensorCopies()
        may_write = trial or noise_config.written or self.train_mode or self._writable_weights
        copies = None if may_write else self._copies
        with ExitStack() as stack:
            stack.enter_context(seed_rngs(seed, self.device))
            state = stack.enter_context(
                preserve_module_state(
                    self.model, written=noise_config.written, copies=copies, external=self._external_state
                )
            )
            stack.enter_context(silence_vmap_fallbacks())
            if "torch._dynamo" in sys.modules:  # compiled code would recompile, and hide its draws
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if not self._scripted_recurrent_layers.isdisjoint(noise_config.flags | self.train_mode):
                stack.enter_context(torchscript.disable_cudnn())
            if self._writable_weights and not trial:
                guard = WeightGuard(self._writable_weights.items())
                stack.enter_context(guard.restore_on_exit())
                stack.enter_context(InPlaceWatcher(guard))
            self.apply_noise_config(noise_config, stack)
            yield state

    def apply_noise_config(self, noise_config: NoiseConfig, stack: ExitStack) -> None:
        """Enable the noise until ``stack`` closes. It must have entered ``preserve_module_state``."""
        for name in noise_config.flags | self.train_mode:
            module = self.modules[name]
            torchscript.set_mode_flag(module, True)
            if name in self.train_mode or torchscript.is_scripted(module):
                continue
            if has_running_statistics(module) and not calls_dropout(module):
                stack.enter_context(wrap_method(module, "forward", partial(_forward_in_eval_mode, module)))
        for name in self.added_dropout if noise_config.added else ():
            added.enable_added_dropout(self.modules[name])
        for name, attribute in noise_config.cleared:
            _clear_attribute(self.modules[name], attribute)

    @cached_property
    def _writable_weights(self) -> dict[str, Tensor]:
        """The parameters that the model may write to for some samples only, which a trial would miss."""
        owners = (module for module in self.modules.values() if may_write_weights(module))
        return {str(id(weight)): weight for module in owners for weight in module.parameters()}

    @cached_property
    def _scripted_recurrent_layers(self) -> frozenset[str]:
        return torchscript.find_scripted_recurrent_layers(self.modules)


def _forward_in_eval_mode(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``forward`` in eval mode, so that only the hooks of ``module`` see ``training=True``."""
    with patch_attributes(module, training=False):
        return forward(*args, **kwargs)


def _clear_attribute(module: nn.Module, attribute: str) -> None:
    """Replace a container by an empty one, and any other value by ``None``."""
    value = getattr(module, attribute, None)
    replacement = copy.copy(value) if isinstance(value, dict | list) else None
    if replacement is not None:
        replacement.clear()
    setattr(module, attribute, replacement)

"""Tracking of which modules are in eval mode during training, and so must stay deterministic in the passes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_mcdu.patching import wrap_method
from lightning_mcdu.sampling.discovery.selection import get_frozen_modules
from lightning_mcdu.sampling.internals import is_compiled
from lightning_mcdu.sampling.noise.interception import get_named_modules
from lightning_mcdu.trainer.namespaces import Trainer
from lightning_mcdu.trainer.state import CallbackState


class ModeFlags:
    """The ``training`` flags of a Trainer's module, in training and in validation.

    A module is frozen if it was in eval mode in all training steps since the last validation. In some steps, a hook
    reads the flags as each module is called. The other steps only compare the flags of the modules that are still
    frozen, which costs nothing if there are none.

    Attributes:
        validation_train_mode: The names of the modules that were in train mode in the latest evaluation loop.
    """

    def __init__(self, trainer: Trainer, state: CallbackState) -> None:
        self.validation_train_mode: frozenset[str] = frozenset()
        self._trainer = trainer
        self._state = state
        self._initial_frozen_modules: list[str] | None = None
        self._frozen: dict[str, nn.Module] | None = None  # None before the first training step of an interval
        self._latest_flags: list[bool] = []  # of `_frozen`, after the latest step
        self._flags_when_called: dict[int, bool] = {}  # by module id, in the current step
        self._is_observing = False
        self._step_patch = ExitStack()

    @property
    def frozen_modules(self) -> list[str] | None:
        """The frozen modules' names from training, a checkpoint or the initial flags, or ``None`` if unknown."""
        saved = self._state.frozen_modules
        return self._initial_frozen_modules if saved is None else saved

    def record_initial_flags(self) -> None:
        """Read the flags that the module was built with."""
        self._initial_frozen_modules = get_frozen_modules(self._trainer.lightning_module)

    def record_validation_flags(self) -> None:
        """Read the flags that the user's hooks have set for an evaluation loop."""
        modules = get_named_modules(self._trainer.lightning_module)
        self.validation_train_mode = frozenset(name for name, module in modules.items() if _is_training(module))

    def start_interval(self) -> None:
        """Let the next training steps replace ``frozen_modules``."""
        self._frozen = None

    def before_training_step(self, is_first_batch: bool, has_compiled_methods: bool) -> None:
        """Observe the step if it starts an interval, starts or ends an epoch, or follows a change of flags."""
        module = self._trainer.lightning_module
        if self._frozen is None:
            self._frozen = dict(get_named_modules(module))
            self._is_observing = True
        elif self._frozen:
            self._is_observing |= is_first_batch or self._trainer.is_last_batch or self._have_flags_changed()
        # A compiled graph would include the hook.
        if self._is_observing and not (has_compiled_methods or any(map(is_compiled, module.modules()))):
            self._step_patch.enter_context(wrap_method(module, "training_step", self._run_observed_step))

    def _run_observed_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with register_module_forward_pre_hook(self._record_call):
            return training_step(*args, **kwargs)

    def _record_call(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and self._trainer.training:  # and not scoring, within a backward hook
            self._flags_when_called[id(module)] = module.training or self._flags_when_called.get(id(module), False)

    def after_training_step(self) -> None:
        """Remove from the frozen modules those that the step has trained."""
        self.close()
        if not self._frozen:
            return
        was_observed = self._is_observing
        if not was_observed and not self._have_flags_changed():
            return
        self._is_observing = not was_observed  # the change may continue inside the next step
        called, self._flags_when_called = self._flags_when_called, {}
        self._frozen = {
            name: module for name, module in self._frozen.items() if not called.get(id(module), _is_training(module))
        }
        self._latest_flags = list(map(_is_training, self._frozen.values()))
        self._is_observing &= bool(self._frozen)
        self._state.frozen_modules = None if "" in self._frozen else sorted(self._frozen)

    def _have_flags_changed(self) -> bool:
        return self._latest_flags != list(map(_is_training, (self._frozen or {}).values()))

    def close(self) -> None:
        """Remove the wrapper around ``training_step``."""
        self._step_patch.close()


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # a frozen TorchScript module has no flag

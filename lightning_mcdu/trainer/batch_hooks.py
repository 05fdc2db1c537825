"""The user's hooks between a dataloader and a step, for the batches that the callback loads itself."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from lightning_mcdu.batch_tree import clone_batch, count_samples, get_tensors, select_rows
from lightning_mcdu.patching import wrap_method
from lightning_mcdu.sampling.state.modules import are_tensors_equal, preserve_module_state
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.namespaces import Trainer
from lightning_mcdu.trainer.side_effects.external_state import ExternalState
from lightning_mcdu.trainer.side_effects.file_writes import discard_file_writes
from lightning_mcdu.trainer.user_hooks import HookCall, HookKey, list_user_hooks

_log = logging.getLogger(__name__)

_BATCH_HOOKS = {"val": "on_validation_batch_start", "test": "on_test_batch_start", "predict": "on_predict_batch_start"}


class BatchHooks:
    """Applies the transfer hooks, and those hooks at the start of a batch that were seen to change it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._edits: dict[tuple[str, int], dict[HookKey, HookCall]] = {}  # by hook name and `dataloader_idx`

    def install(self, cleanup: ExitStack) -> None:
        """Observe, until ``cleanup`` closes, which hooks at the start of a batch change that batch."""
        for key, owner, name in list_user_hooks(self._trainer, tuple(_BATCH_HOOKS.values())):
            cleanup.enter_context(wrap_method(owner, name, partial(self._observe_hook, key, owner, name)))

    def _observe_hook(self, key: HookKey, owner: object, name: str, hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        position = 0 if owner is self._trainer.lightning_module else 2
        if kwargs or args[position + 1 : position + 2] != (0,):  # it is not the Trainer's call for the first batch
            return hook(*args, **kwargs)
        leading_args, (batch, _, *dataloader_idx) = args[:position], args[position:]
        previous = None
        with _log_and_suppress_errors(name):
            previous = clone_batch(batch)
        returned = hook(*args)
        with _log_and_suppress_errors(name):
            if previous is not None and _has_changed(batch, previous):
                sample = select_rows(previous, count_samples(previous) or 1, [0])
                edit = partial(_edit_batch, lambda batch: hook(*leading_args, batch, 0, *dataloader_idx), sample)
                self._edits.setdefault((name, sum(dataloader_idx)), {})[key] = HookCall(owner, name, edit)
        return returned

    def prepare_batch(self, role: str, dataloader_idx: int, batch: Any) -> Any:
        """Return ``batch`` as the step of a "val", "test" or "predict" loop would get it."""
        batch = internals.prepare_batch(self._trainer, batch, dataloader_idx)
        for _, hook in sorted(self._edits.get((_BATCH_HOOKS[role], dataloader_idx), {}).items()):
            with discard_file_writes():
                batch = hook.call(batch)
        return batch

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Undo what the hooks and the module change in this context."""
        module = self._trainer.lightning_module
        hooks = [hook for edits in self._edits.values() for hook in edits.values()]
        with ExitStack() as stack:
            if hooks or internals.has_transfer_hooks(self._trainer):
                names = (*internals.TRANSFER_HOOKS, *(hook.name for hook in hooks))
                stack.enter_context(ExternalState(module, names, [hook.owner for hook in hooks]).preserve_objects())
            stack.enter_context(preserve_module_state(module))
            yield


def _edit_batch(edit: Callable[[Any], object], sample: Any, batch: Any) -> Any:
    """Return ``batch`` after ``edit``, which gets copies of ``sample`` for the fields that it lacks, such as labels."""
    placeholders = select_rows(sample, 1, [0] * (count_samples(batch) or 1))
    if type(placeholders) is list and type(batch) in (list, tuple, Tensor):
        fields = [batch] if type(batch) is Tensor else list(batch)
        edit(completed := fields + placeholders[len(fields) :])
        return completed if len(fields) >= len(placeholders) else completed[: len(fields)]
    if type(placeholders) is dict and type(batch) is dict:
        edit(mapping := placeholders | batch)
        return {key: value for key, value in mapping.items() if key in batch or key not in placeholders}
    edit(batch)
    return batch


@contextmanager
def _log_and_suppress_errors(hook_name: str) -> Iterator[None]:
    """Log an error in observing the hook ``hook_name``, so that it does not end the run."""
    try:
        yield
    except Exception as error:
        _log.debug("Cannot tell whether `%s` changes its batch: %r", hook_name, error)


def _has_changed(batch: Any, previous: Any) -> bool:
    tensors, previous_tensors = get_tensors(batch), get_tensors(previous)
    kinds, previous_kinds = ([(each.dtype, each.device) for each in own] for own in (tensors, previous_tensors))
    return kinds != previous_kinds or not all(map(are_tensors_equal, tensors, previous_tensors, strict=True))

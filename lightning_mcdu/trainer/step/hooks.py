"""Telling the user's forward hooks that only observe from those that are part of the model."""

import dis
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import compress, pairwise
from typing import Any, override

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from lightning_mcdu.batch_tree import get_tensors, is_plain_tensor
from lightning_mcdu.sampling.internals import has_storage
from lightning_mcdu.sampling.state.modules import are_tensors_equal
from lightning_mcdu.trainer.step import internals
from lightning_mcdu.trainer.step.subgraph import reject_on_error


class ForwardHooks:
    """What the hooks on ``model`` did in the Trainer's own calls. A hook is known by the id of its handle.

    A hook inside compiled code cannot be watched. It counts as an observer until ``activate_unseen``.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: set[int] = set()
        self._active: set[int] = set()  # they change a value or their module, or the model reads what they keep
        self._retaining: set[int] = set()  # they have retained a tensor, which the model may read
        # The storage of each tensor that a hook holds a reference to, with the keys of those hooks.
        self._storages = weakref.WeakKeyDictionary[UntypedStorage, set[int]]()
        self.find_modules()

    def find_modules(self) -> None:
        """Look for the model's submodules again. For each batch, that would take too long."""
        modules = list(self._model.modules())
        compiled = {inner for module in modules if internals.is_compiled(module) for inner in module.modules()}
        self._watchable_stores = internals.get_forward_hook_stores(set(modules) - compiled, not compiled)
        self._compiled_stores = internals.get_forward_hook_stores(compiled, bool(compiled))

    @property
    def are_known(self) -> bool:
        """Whether each hook that can be watched has been seen at work."""
        return all(key in self._seen for store in self._watchable_stores if store for key in store)

    @property
    def exist(self) -> bool:
        """Whether there is a hook that can be watched."""
        return any(self._watchable_stores)

    def activate_unseen(self) -> bool:
        """Activate the hooks inside compiled code, and those that keep tensors. Returns whether there were any."""
        keys = {key for store in self._compiled_stores for key in store}.union(self._retaining) - self._active
        self._active |= keys
        return bool(keys)

    @property
    def muted_retaining_hooks(self) -> frozenset[int]:
        """The hooks that count as observers, although they retain tensors."""
        return frozenset(self._retaining - self._active)

    def retry_with_retaining_hooks[T](self, attempt: Callable[[], T | None]) -> T | None:
        """Activate ``muted_retaining_hooks`` and return ``attempt()``. Mute them if it raises or gives ``None``."""
        keys = self.muted_retaining_hooks
        self._active |= keys
        result = reject_on_error(attempt)() if keys else None
        self._active -= keys if result is None else set()
        return result

    def track_copies(self) -> AbstractContextManager[object]:
        """Return a context in which a copy of a tensor that a hook has kept counts as that tensor."""

        def note_copies(keys: set[int], results: list[UntypedStorage]) -> None:
            self._storages.update(dict.fromkeys(results, keys))

        return self._observe_reads(note_copies)

    def activate_on_read(self) -> AbstractContextManager[object]:
        """Return a context that activates the hooks whose kept tensors are read in it, such as feature maps."""
        return self._observe_reads(lambda keys, _: self._active.update(keys))

    def _observe_reads(
        self, observe: Callable[[set[int], list[UntypedStorage]], None]
    ) -> AbstractContextManager[object]:
        def observe_call(arguments: Any, result: Any) -> None:
            keys = set[int]().union(*(self._storages.get(each, ()) for each in _list_storages(arguments)))
            if keys and (results := _list_storages(result)):
                observe(keys, results)

        has_observers = not self._active.issuperset(set().union(*self._storages.values()))
        return _CallObserver(observe_call) if has_observers else nullcontext()

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Use this around one of the Trainer's calls of the model."""
        with _replace_hooks(self._watchable_stores, self._call_watched):
            yield

    @contextmanager
    def mute(self) -> Iterator[None]:
        """Skip the hooks that only observe, and remove those that are added meanwhile."""
        stores = [*self._watchable_stores, *self._compiled_stores]
        keys = {key for store in stores if store for key in store}
        unseen = {key for store in self._compiled_stores if store for key in store}

        def call_unless_observer(key: int, hook: Any, *arguments: Any) -> Any:
            is_observer = key in self._seen or (key in unseen and not _may_act_in_train_mode(hook))
            return None if is_observer and key not in self._active else hook(*arguments)

        try:
            with _replace_hooks(stores, call_unless_observer):
                yield
        finally:
            for store in filter(None, stores):  # a step that is cut short does not get to remove its own
                for key in store.keys() - keys:
                    del store[key]

    def _call_watched(self, key: int, hook: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or key in self._active:
            return hook(module, *arguments)
        tensors, attributes = get_tensors(arguments), list(map(id, vars(module).values()))
        with internals.disable_function_modes():
            copies = [tensor.detach().clone() for tensor in tensors]
        made: list[weakref.ref[Tensor]] = []
        reference_counts = list(map(sys.getrefcount, tensors))
        with _CallObserver(lambda _, output: made.extend(map(weakref.ref, get_tensors(output)))):
            result = hook(module, *arguments)
        self._seen.add(key)
        kept = compress(tensors, list(map(operator.gt, map(sys.getrefcount, tensors), reference_counts, strict=True)))
        for storage in _list_storages([*kept, *(each() for each in made)]):
            self._storages.setdefault(storage, set()).add(key)
            self._retaining.add(key)
        with internals.disable_function_modes():
            has_written = not all(map(are_tensors_equal, tensors, copies, strict=True))
        has_replaced = result is not None and not any(result is argument for argument in arguments)
        has_changed_module = attributes != list(map(id, vars(module).values()))
        if has_written or has_replaced or has_changed_module or _may_act_in_train_mode(hook):
            self._active.add(key)
        return result


class _CallObserver(TorchFunctionMode):
    """Passes the arguments and the result of each torch function to ``observe``."""

    def __init__(self, observe: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self._observe = observe

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._observe((args, kwargs), result)
        return result


def _list_storages(tree: Any) -> list[UntypedStorage]:
    with internals.disable_function_modes():
        return [each.untyped_storage() for each in get_tensors(tree) if is_plain_tensor(each) and has_storage(each)]


def _may_act_in_train_mode(hook: Any) -> bool:
    """Whether the hook reads a mode flag and can return a value. A call in eval mode cannot show what it then does."""
    while isinstance(hook, partial):
        hook = hook.args[-1] if isinstance(hook, _ReplacedHook) else hook.func
    code = getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)
    if code is None or "training" not in code.co_names:
        return False
    return any(
        last.opname == "RETURN_VALUE" and (first.opname, first.argval) != ("LOAD_CONST", None)
        for first, last in pairwise(dis.get_instructions(code))
    )


class _ReplacedHook(partial[Any]):
    """``partial(function, key, hook)``. A copy or a pickle of a module gets the user's own hook in its place."""

    def __reduce__(self) -> Any:
        return next, (iter([self.args[-1]]),)


@contextmanager
def _replace_hooks(stores: Sequence[dict[int, Any]], function: Callable[..., Any]) -> Iterator[None]:
    def restore_hook(store: dict[int, Any], key: int, hook: Any) -> None:
        if key in store:  # a hook may remove itself
            store[key] = hook

    with ExitStack() as stack:
        for store in filter(None, stores):
            for key, hook in list(store.items()):
                stack.callback(restore_hook, store, key, hook)
                store[key] = _ReplacedHook(function, key, hook)
        yield

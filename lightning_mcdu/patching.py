"""Temporary patches of an instance's methods and attributes, which pickles and copies of the instance do not include.

A patch is an entry in the instance's ``__dict__``. Unlike a forward hook, a patched ``forward`` sees direct calls, can
skip the call, and does not disable the fused kernels of torch's transformer layers.
"""

import annotationlib
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, override

_MISSING = sentinel("_MISSING")


@contextmanager
def wrap_method(instance: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of one instance's method through ``wrapper`` while the context is open.

    The method keeps its signature. Wrappers nest, the latest one outermost, and can be removed in any order.

    Args:
        instance: An object with a ``__dict__``.
        name: The name of the method.
        wrapper: Called as ``wrapper(method, *args, **kwargs)``, where ``method`` is the bound method that it replaces.

    Raises:
        AttributeError: If ``instance`` has no attribute ``name``.

    Example:
        >>> from torch import nn
        >>> layer = nn.Identity()
        >>> with wrap_method(layer, "forward", lambda forward, value: forward(value) + 1):
        ...     layer(1)
        2
    """
    wrapped = WrappedMethod(instance, name, wrapper)
    try:
        with _apply_patches(instance, {name: wrapped}):
            yield
    finally:
        wrapped.deactivate()


@contextmanager
def wrap_forwards(modules: Mapping[str, object], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wrap the ``forward`` of each of ``modules``, by name, in ``wrapper(name, forward, *args, **kwargs)``."""
    with ExitStack() as stack:
        for name, module in modules.items():
            if hasattr(module, "forward"):  # a scripted container has none
                stack.enter_context(wrap_method(module, "forward", partial(wrapper, name)))
        yield


def patch_attributes(instance: object, /, **values: object) -> AbstractContextManager[None]:
    """Set attributes of one instance while the context is open, bypassing its ``__setattr__``.

    Args:
        instance: An object with a ``__dict__``.
        **values: The temporary value of each attribute.

    Returns:
        A context manager that restores the attributes on exit. Contexts can be closed in any order.

    Example:
        >>> from torch import nn
        >>> layer = nn.Dropout()
        >>> with patch_attributes(layer, p=0.1):
        ...     layer.p
        0.1
    """
    return _apply_patches(instance, values)


class WrappedMethod:
    """Calls ``wrapper(method, ...)``. It has the attributes of the original method, which ``inspect`` reads."""

    __slots__ = ("__dict__", "__weakref__", "_method", "_original", "_target", "_wrapper")

    def __init__(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        method = getattr(instance, name)
        self._method: Callable[..., Any] = method
        self._original: Callable[..., Any] = method._original if type(method) is WrappedMethod else method
        self._wrapper = wrapper
        self._target = instance, name
        self.__module__ = getattr(method, "__module__", "")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # Lightning unwraps a step only once, to read the parameters under its decorator
            return getattr(self._original, name, self._original)
        if name == "__signature__" and hasattr(self._original, "__wrapped__"):  # that function is not bound
            return inspect.signature(self._original, annotation_format=annotationlib.Format.FORWARDREF)
        return getattr(self._original, name)

    @override
    def __reduce__(self) -> Any:
        """Serialise a stored reference to this object as the plain method of the instance."""
        return getattr, self._target

    def deactivate(self) -> None:
        """Bypass the wrapper from now on, since outer wrappers and user code may still hold this object."""
        self._wrapper = operator.call


@dataclass(eq=False, slots=True)
class _Patch:
    name: str
    value: object
    previous_value: object

    def revert(self, attributes: dict[str, Any]) -> None:
        """Restore the previous value in ``attributes``, unless other code has since replaced a wrapped method."""
        if type(self.value) is WrappedMethod and attributes.get(self.name) is not self.value:
            return
        if self.previous_value is _MISSING:
            attributes.pop(self.name, None)
        else:
            attributes[self.name] = self.previous_value


class _PatchStack:
    """The active patches of one instance, oldest first. The instance holds it through its ``__reduce_ex__``."""

    def __init__(self, instance: object) -> None:
        self._instance = instance
        self._patches: list[_Patch] = []

    def push(self, name: str, value: object) -> _Patch:
        """Set the attribute ``name`` to ``value``, and return the handle for ``remove``."""
        attributes = vars(self._instance)
        if not self._patches:  # pickle and copy look these two methods up on the instance
            attributes["__reduce_ex__"] = self._reduce
            if hasattr(type(self._instance), "__deepcopy__"):
                attributes["__deepcopy__"] = self._deepcopy
        patch = _Patch(name, value, attributes.get(name, _MISSING))
        self._patches.append(patch)
        attributes[name] = value
        return patch

    def remove(self, patch: _Patch) -> None:
        """Undo ``patch``. A later patch of the same attribute stays in effect."""
        attributes = vars(self._instance)
        index = self._patches.index(patch)
        del self._patches[index]
        for later_patch in self._patches[index:]:
            if later_patch.name == patch.name:
                hidden_attributes = {patch.name: later_patch.previous_value}
                patch.revert(hidden_attributes)
                later_patch.previous_value = hidden_attributes.get(patch.name, _MISSING)
                return
        patch.revert(attributes)
        if not self._patches:
            _remove_copy_methods(attributes)

    def _reduce(self, protocol: int) -> Any:
        return self._call_unpatched("__reduce_ex__", protocol)

    def _deepcopy(self, memo: dict[int, Any]) -> Any:
        return self._call_unpatched("__deepcopy__", memo)

    def _call_unpatched(self, method_name: str, argument: object) -> Any:
        """Call a method of the instance while its ``__dict__`` is a copy without the patches."""
        patched_attributes = vars(self._instance)
        attributes = patched_attributes.copy()
        for patch in reversed(self._patches):
            patch.revert(attributes)
        _remove_copy_methods(attributes)
        object.__setattr__(self._instance, "__dict__", attributes)
        try:
            return getattr(self._instance, method_name)(argument)
        finally:
            object.__setattr__(self._instance, "__dict__", patched_attributes)


def _remove_copy_methods(attributes: dict[str, Any]) -> None:
    attributes.pop("__reduce_ex__", None)
    attributes.pop("__deepcopy__", None)


@contextmanager
def _apply_patches(instance: object, values: dict[str, Any]) -> Iterator[None]:
    reduce_method = vars(instance).get("__reduce_ex__")
    stack = reduce_method.__self__ if reduce_method else _PatchStack(instance)
    patches = [stack.push(name, value) for name, value in values.items()]
    try:
        yield
    finally:
        for patch in reversed(patches):
            stack.remove(patch)

"""The torch function mode that identifies the site of each random draw, and routes the draw to a handler."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol, override

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_mcdu.record import Site
from lightning_mcdu.sampling.internals import COMPILED_MODULE_SUFFIX, disable_dispatch_modes, is_inside_vmap, is_mapped
from lightning_mcdu.sampling.noise.masks import Masks, SiteKey, Slots
from lightning_mcdu.sampling.noise.thresholds import MaskThreshold, ThresholdTracker

Handler = Callable[..., Any]  # takes the interceptor, the torch function, and that function's arguments
CallSite = tuple[str, str, int]  # the name of a module, the name of its method, and a bytecode offset


@dataclass(frozen=True)
class NoiseConfig:
    """The settings that enable a model's randomness.

    Attributes:
        flags: The modules in train mode.
        forced: The rate of each dropout call that is enabled although its module stays in eval mode.
        only: If given, dropout in all other modules is disabled, even if it has ``training=True`` hard-coded.
        written: The tensors that the model overwrites, and of which it therefore gets copies.
        added: Whether the dropout of ``add_dropout`` is enabled.
        muted: The draws that are replaced by their mean: augmentation, and noise that does not reach the output.
        cleared: The attributes, as ``(module, attribute)``, in which modules would keep a mask between calls.
    """

    flags: frozenset[str] = frozenset()
    forced: Mapping[CallSite, float] = field(default_factory=dict)
    only: frozenset[str] | None = None
    written: frozenset[str] = frozenset()
    added: bool = False
    muted: frozenset[CallSite] = frozenset()
    cleared: frozenset[tuple[str, str]] = frozenset()

    def disable_noise(self) -> NoiseConfig:
        """Return a configuration without noise, which still copies the tensors that the model overwrites."""
        return NoiseConfig(written=self.written)


@dataclass
class Draw:
    """One use of random numbers in a forward call."""

    site: Site
    key: SiteKey
    call_site: CallSite
    is_dropout: bool = False
    shape: tuple[int, ...] = ()
    supplied: bool = True  # False if torch's own kernel draws the numbers
    ordered: bool = True  # False if the rows of the samples are interleaved, as in a packed sequence
    is_augmentation: bool = False  # set only in a trace
    threshold: MaskThreshold | None = None  # set if the numbers are used only to compute one mask


class Observer(Protocol):
    """A tracer, which is notified of the events that the dispatcher does not show."""

    def record_draw(self, draw: Draw, values: Tensor) -> None:
        """Record that ``values`` are the random numbers of ``draw``."""

    def record_operation(self, name: str, arguments: list[Tensor], results: list[Tensor]) -> object:
        """Record an operation that has run."""


def get_named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules of ``model`` by the names that they have without ``torch.compile``."""
    return {remove_compile_wrappers(name): module for name, module in model.named_modules()}


def remove_compile_wrappers(name: str) -> str:
    """Return the module name ``name`` without the components that ``torch.compile`` inserts."""
    return f".{name}".replace(COMPILED_MODULE_SUFFIX, "")[1:]


class Interceptor(TorchFunctionMode):
    """Intercepts the random functions of one forward call.

    Args:
        names: The name of each module of the model, by its ``id``.
        noise_config: The draws that are enabled.
        handlers: The replacement of each intercepted torch function.
        supply: The source of random numbers. If ``None``, each draw is recorded and replaced by its mean.
    """

    def __init__(
        self,
        names: Mapping[int, str],
        noise_config: NoiseConfig,
        handlers: Mapping[Any, Handler],
        supply: tuple[Masks, Slots] | None,
    ) -> None:
        super().__init__()
        self.noise_config = noise_config
        self.supply = supply
        self.draws: list[Draw] = []
        self.vectorised = False
        self.neutral_uniform = 0.5  # replaces uniform noise if `supply` is None
        self.observer: Observer | None = None
        self.is_approximate = False  # whether a muted draw had no mean that leaves the output unchanged
        self.thresholds = ThresholdTracker()
        self._names = names
        self._handlers = handlers
        self._delegated_site: Site | None = None
        self._draw_counts: Counter[str] = Counter()

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func)
        kwargs = kwargs or {}
        result = func(*args, **kwargs) if handler is None else handler(self, func, *args, **kwargs)
        if self.thresholds.tracked:
            self.thresholds.record_call(getattr(func, "__name__", ""), args, kwargs, result)
        return result

    def find_call_site(self) -> CallSite:
        """Return the innermost method of the model on the stack. Hooks would miss direct calls of ``forward``."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code.co_argcount and code.co_varnames[0] == "self":
                name = self._names.get(id(frame.f_locals.get("self")))
                if name is not None:
                    return name, code.co_name, frame.f_lasti
            frame = frame.f_back
        return "", "", 0

    def add_draw(self, call_site: CallSite, kind: str, rate: float | None, is_dropout: bool = False) -> Draw:
        """Append a draw to ``draws``, and return it."""
        module = call_site[0]
        self._draw_counts[module] += 1
        draw = Draw(Site(module, kind, rate), (module, self._draw_counts[module]), call_site, is_dropout)
        self.draws.append(draw)
        return draw

    def add_native_draw(self, kind: str) -> Draw:
        """Append and return a draw that one of torch's kernels has made."""
        draw = self.add_draw(self.find_call_site(), kind, None, is_dropout=self._delegated_site is not None)
        draw.site = self._delegated_site or draw.site
        draw.supplied = False
        return draw

    def add_dropout_draw(self, kind: str, rate: float, training: bool) -> Draw | None:
        """Append the draw of a dropout call if it is enabled. Return it, or ``None`` if nothing is to be dropped."""
        config = self.noise_config
        is_active = training and rate > 0
        if not (is_active or config.forced):
            return None
        call_site = self.find_call_site()
        if not (is_active or call_site in config.forced) or call_site in config.muted:
            return None
        if config.only is not None and call_site[0] not in config.only:
            return None
        draw = self.add_draw(call_site, kind, float(rate) if is_active else config.forced[call_site], is_dropout=True)
        return draw if self.supply else None

    def can_supply(self, like: Tensor) -> bool:
        """Return ``False`` for a nested tensor, and under the model's own vmap, which has its own randomness rule."""
        return not like.is_nested and (self.vectorised or not is_inside_vmap())

    def delegate_to_torch(self, draw: Draw, call: Callable[[], Tensor]) -> Tensor:
        """Remove ``draw``, the latest dropout draw, and return ``call()``, which uses torch's own random numbers."""
        self.draws.pop()
        self._delegated_site = draw.site
        try:
            return call()
        finally:
            self._delegated_site = None

    def draw_values(self, draw: Draw, shape: Sequence[int], like: Tensor, rate: float | None, part: int = 0) -> Tensor:
        """Return the random numbers of ``draw``, which the caller may overwrite. See ``Masks.draw``."""
        assert self.supply
        masks, slots = self.supply
        draw.shape = tuple(shape)
        if self.observer is None:
            return masks.draw(draw.key, part, slots, shape, like, rate)
        with disable_dispatch_modes():
            values = masks.draw(draw.key, part, slots, shape, like, rate)
        self.observer.record_draw(draw, values)
        return values

    def store(self, target: Tensor, values: Tensor) -> Tensor:
        """Complete an in-place call. Under vmap, a ``target`` that all passes share cannot hold a value for each."""
        if not self.vectorised or is_mapped(target):
            return target.copy_(values)
        if target.is_floating_point():
            target.fill_(float("nan"))  # a model that reads `target` again then fails verification
        return values

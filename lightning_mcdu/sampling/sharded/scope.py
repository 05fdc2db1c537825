"""A scope in which each rank can call a sharded model independently of the other ranks.

FSDP2 is suspended in it, so nothing that training depends on changes. A module that ``fully_shard`` was applied to gets
its parameters from a ``ShardServer`` for the duration of each call, as ordinary tensors that are then freed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.patching import patch_attributes, wrap_method
from lightning_mcdu.sampling.discovery.tracer import Tracer
from lightning_mcdu.sampling.internals import disable_dispatch_modes, disable_function_modes, get_forward_hooks
from lightning_mcdu.sampling.sharded import internals
from lightning_mcdu.sampling.sharded.checks import get_unsupported_sharding_reason, is_distributed
from lightning_mcdu.sampling.sharded.server import ShardServer

_SERVERS: dict[int, tuple[ShardServer, int]] = {}  # by the id of each shard in an open scope; with its index


@contextmanager
def serve_shards(model: nn.Module, is_final: bool = True) -> Iterator[ShardServer | None]:
    """Let this rank call ``model`` any number of times. If ``model`` is sharded, all ranks must enter this context.

    On exit, also by an exception, a rank serves the others until they have left too.

    Args:
        model: Any module.
        is_final: ``False`` if this rank enters a final scope later. The ranks' numbers of other scopes may differ.

    Yields:
        The server, or ``None`` if ``model`` is not sharded or is already within a scope.

    Raises:
        MCDropoutError: If ``model`` is sharded in an unsupported way, or the context raised on another rank.
    """
    states = _find_active_states(model)
    if not states:
        yield None
        return
    with ExitStack() as stack:
        server = _replace_fsdp(states, stack)
        try:
            yield server
        except Exception:
            server.report_failure()
            raise
        server.serve_until_idle(is_finished=is_final)


def check_callable(model: nn.Module) -> None:
    """Raise ``MCDropoutError`` if ``model`` is sharded, unless it is within ``serve_shards``."""
    if _find_active_states(model):
        raise MCDropoutError(
            "A model that `fully_shard` was applied to is supported only by the callback, `estimate_uncertainty`, "
            "`sample_passes` and `fit_temperature`. Use a consolidated checkpoint here."
        )


def gather_weight(weight: Tensor) -> Tensor:
    """Return all values of a parameter. If it is sharded, this must be called within ``serve_shards``."""
    if id(weight) not in _SERVERS:
        return weight
    server, index = _SERVERS[id(weight)]
    return server.gather_parameters(range(index, index + 1))[0]


def is_gathered_on_demand(weight: Tensor) -> bool:
    """Return whether ``gather_weight`` has to communicate for ``weight``."""
    return id(weight) in _SERVERS


def _find_active_states(model: nn.Module) -> list[internals.FSDPState]:
    """Return the states that no scope has suspended. Raise if the sharding is unsupported."""
    if not (is_distributed() and isinstance(model, nn.Module)):  # the caller reports a wrong type
        return []
    states = internals.find_fsdp_states(model.modules())
    active_states = [state for state in states if not internals.is_suspended(state)]
    is_within_scope = bool(_SERVERS) and not active_states  # then `model` may be a part of the checked model
    if not is_within_scope and (reason := get_unsupported_sharding_reason(model)):
        raise MCDropoutError(reason)
    return active_states


def _replace_fsdp(states: list[internals.FSDPState], stack: ExitStack) -> ShardServer:
    """Send the calls of the states' modules to a new server until ``stack`` closes."""
    served: list[internals.ManagedParameter] = []
    server = ShardServer(served, internals.get_device(states[0]))
    for state in states:
        # FSDP2 keeps some parameters gathered between calls, such as those of the root. They are used as they are.
        managed = internals.get_managed_parameters(state)
        sharded = [each for each in managed if internals.is_distributed_tensor(each.get_registered())]
        group = _ParameterGroup(state, sharded, server, first_index=len(served))
        group.install(stack)
        for parameter in sharded:
            shard = parameter.get_registered()
            _SERVERS[id(shard)] = server, len(served)
            stack.callback(_SERVERS.pop, id(shard))
            served.append(parameter)
    return server


class _ParameterGroup:
    """The sharded ``parameters`` of one call of ``fully_shard``, which are gathered together."""

    def __init__(
        self,
        state: internals.FSDPState,
        parameters: list[internals.ManagedParameter],
        server: ShardServer,
        first_index: int,
    ) -> None:
        self._state = state
        self._parameters = parameters
        self._shards = [parameter.get_registered() for parameter in parameters]
        self._server = server
        self._indices = range(first_index, first_index + len(parameters))

    def install(self, stack: ExitStack) -> None:
        """Gather the parameters for each call of the group's modules, until ``stack`` closes."""
        internals.suspend_fsdp(self._state, stack, self._prepare_call, self._finish_call)
        stack.callback(self._register, self._shards)
        for module in internals.get_modules(self._state):
            # Later wrappers are outer ones, so a call whose output is cached gathers nothing.
            stack.enter_context(wrap_method(module, "forward", self._call_gathered))
            if get_forward_hooks(module):  # they may read the parameters too
                call = partial(self._call_gathered, partial(internals.call_with_hooks, module))
                stack.enter_context(patch_attributes(module, _call_impl=call))

    def _call_gathered(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_sharded = self._is_sharded()
        try:
            args, kwargs = self._prepare_call(None, args, kwargs)
            return internals.cast_output(self._state, method(*args, **kwargs))
        finally:
            if was_sharded:
                self._register(self._shards)

    def _prepare_call(self, _: object, args: Any, kwargs: Any) -> Any:
        if self._is_sharded():
            self._register(list(map(_make_parameter, self._server.gather_parameters(self._indices))))
        return internals.cast_inputs(self._state, args, kwargs)

    def _finish_call(self, _: object, __: object, output: Any) -> Any:
        self._register(self._shards)
        return internals.cast_output(self._state, output)

    def _is_sharded(self) -> bool:
        return bool(self._shards) and self._parameters[0].get_registered() is self._shards[0]

    def _register(self, values: list[nn.Parameter]) -> None:
        with disable_function_modes():
            for parameter, value in zip(self._parameters, values, strict=True):
                parameter.register(value)


def _make_parameter(values: Tensor) -> nn.Parameter:
    """Return a parameter for one call, which a running trace knows as a weight."""
    with disable_function_modes(), disable_dispatch_modes(), internals.disable_transforms():
        weight = nn.Parameter(values, requires_grad=False)  # autocast would otherwise cache its cast
    vars(weight)["is_temporary"] = True
    for mode in internals.get_dispatch_modes():
        if isinstance(mode, Tracer):
            mode.graph.add_parameter(weight)
    return weight

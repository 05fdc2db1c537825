"""Handlers for a model's own collective calls. Ranks make different numbers of calls, so none may wait for another.

Each gives the result for ranks that all have this rank's data, as for the statistics of a moving codebook. A
prediction that depends on such a result is refused.
"""

from typing import Any

import torch
from torch import Tensor, distributed

from lightning_mcdu.sampling.noise.interception import Handler, Interceptor

COLLECTIVE = "collective"  # the name of the node in a trace


def _finish_call(mode: Interceptor, results: list[Tensor], options: dict[str, Any]) -> object:
    """Record the call in a trace, and return what stands for the handle of an asynchronous one."""
    if mode.observer and distributed.get_world_size(options["group"]) > 1:
        mode.observer.record_operation(COLLECTIVE, results, results)
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return future if options["async_op"] else None


def _handle_reduce(mode: Interceptor, func: Any, /, tensor: Tensor, **options: Any) -> object:
    if options["op"] == distributed.ReduceOp.SUM:
        tensor.mul_(distributed.get_world_size(options["group"]))
    return _finish_call(mode, [tensor], options)


def _handle_gather(mode: Interceptor, func: Any, /, outputs: Any, tensor: Tensor, **options: Any) -> object:
    parts = outputs if isinstance(outputs, list) else outputs.view(-1, *tensor.shape)
    return _finish_call(mode, [part.copy_(tensor) for part in parts], options)


def _handle_broadcast(mode: Interceptor, func: Any, /, tensor: Tensor, **options: Any) -> object:
    return _finish_call(mode, [tensor], options)


_HANDLERS_BY_NAME: dict[str, Handler] = {
    "all_reduce": _handle_reduce,
    "reduce": _handle_reduce,
    "all_gather": _handle_gather,
    "all_gather_single": _handle_gather,
    "all_gather_into_tensor": _handle_gather,
    "broadcast": _handle_broadcast,
}
HANDLERS: dict[Any, Handler] = {
    getattr(distributed, name): handler for name, handler in _HANDLERS_BY_NAME.items() if hasattr(distributed, name)
}

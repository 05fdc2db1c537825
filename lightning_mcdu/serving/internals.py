"""All private names of torch that serving uses."""

from typing import Any

import torch

assume = torch._check  # tells a trace that a condition on symbolic sizes holds


def is_fake(value: Any) -> bool:
    """Return whether ``value`` is a tensor without values, as in ``torch.export``."""
    return isinstance(value, torch._subclasses.FakeTensor)


def break_graph(reason: str) -> None:
    """End the graph that ``torch.compile`` is tracing. With ``fullgraph=True``, it raises an error with ``reason``."""
    torch._dynamo.graph_break(msg=reason)

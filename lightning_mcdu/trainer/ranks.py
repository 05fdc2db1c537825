"""The ranks of a Trainer, which serve each other the parameters of a sharded model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import override

from torch import nn

from lightning_mcdu.data.sharding import Ranks
from lightning_mcdu.sampling.sharded.scope import serve_shards
from lightning_mcdu.sampling.sharded.server import ShardServer


@dataclass(frozen=True)
class ServingRanks(Ranks):
    """Within ``serve_shards``, a rank that waits in ``gather`` serves those that are still calling the model."""

    _servers: list[ShardServer] = field(default_factory=list, compare=False)

    @contextmanager
    def serve_shards(self, model: nn.Module, is_final: bool) -> Iterator[None]:
        """Enter the function ``serve_shards`` with these arguments."""
        with serve_shards(model, is_final) as server:
            self._servers.extend([server] if server else [])
            try:
                yield
            finally:
                self._servers.clear()

    @override
    def gather[T](self, value: T) -> list[T]:
        for server in self._servers:
            server.serve_until_idle(is_finished=True)
        return super().gather(value)

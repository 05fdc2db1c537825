"""The protocol by which the ranks gather parameters for each other, whatever calls each of them makes.

In a round, each rank announces either the range of parameters that it needs, or that it has nothing to do. All ranks
then gather the lowest of the requested ranges, so a rank in an earlier layer catches up and later rounds serve several
ranks at once. A rank without work takes part in the rounds until no rank has a request. All ranks therefore make the
same collective calls in the same order, since they decide from the same announcements.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed
from torch import Tensor

from lightning_mcdu.errors import MCDropoutError, describe_error
from lightning_mcdu.sampling.internals import disable_dispatch_modes, disable_function_modes
from lightning_mcdu.sampling.sharded import internals
from lightning_mcdu.sampling.sharded.gathering import gather_tensors


class _Status(IntEnum):
    REQUESTING = 0
    PAUSED = 1  # it resumes once no rank has a request
    FINISHED = 2  # it resumes once no rank has a request or is paused
    FAILED = 3


class _Announcement(NamedTuple):
    status: int
    start: int = 0
    stop: int = 0


class ShardServer:
    """Gathers ``parameters``, which are in the same order on all ranks. Announcements use the default group."""

    def __init__(self, parameters: Sequence[internals.ManagedParameter], device: torch.device) -> None:
        self._parameters = parameters
        self._device = device
        self._fatal_error: str | None = None  # after which the ranks are no longer in the same round

    def gather_parameters(self, indices: range) -> list[Tensor]:
        """Return the whole tensors of the parameters at ``indices``. Other ranks' requests are served meanwhile."""
        request = _Announcement(_Status.REQUESTING, indices.start, indices.stop)
        with self._communicate():
            while (served := min(self._exchange(request))) != request:
                self._serve(served)
            return gather_tensors(self._parameters[indices.start : indices.stop], is_needed=True)

    def serve_until_idle(self, is_finished: bool) -> None:
        """Serve the other ranks until none has a request.

        Args:
            is_finished: Whether to serve on while other ranks only pause, as between the batches of a longer loop.

        Raises:
            MCDropoutError: If another rank has called ``report_failure``.
        """
        announcements = self._serve_with_status(_Status.FINISHED if is_finished else _Status.PAUSED)
        if failed_ranks := [rank for rank, each in enumerate(announcements) if each.status == _Status.FAILED]:
            self._fatal_error = (
                f"MC dropout on a sharded model failed on rank {failed_ranks[0]}, which shows the cause."
            )
            raise MCDropoutError(self._fatal_error)

    def report_failure(self) -> None:
        """Serve the other ranks until none has a request, and make their ``serve_until_idle`` raise."""
        if self._fatal_error is None:
            self._serve_with_status(_Status.FAILED)

    def _serve_with_status(self, status: _Status) -> list[_Announcement]:
        if not self._parameters:
            return []
        with self._communicate():
            while True:
                announcements = self._exchange(_Announcement(status))
                lowest, highest = min(announcements), max(announcements)
                if lowest.status == _Status.REQUESTING:
                    self._serve(lowest)
                elif lowest.status == status or highest.status == _Status.FAILED:
                    return announcements

    def _exchange(self, announcement: _Announcement) -> list[_Announcement]:
        sent = torch.tensor(announcement, dtype=torch.int64, device=self._device)
        received = [torch.empty_like(sent) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(received, sent)
        return [_Announcement(*row) for row in torch.stack(received).tolist()]

    def _serve(self, request: _Announcement) -> None:
        gather_tensors(self._parameters[request.start : request.stop], is_needed=False)

    @contextmanager
    def _communicate(self) -> Iterator[None]:
        """Hide the collectives from traces and vmap. After a failure in one, a caller's retry must not start more."""
        if self._fatal_error:
            raise MCDropoutError(self._fatal_error)
        try:
            with (
                disable_function_modes(),
                disable_dispatch_modes(),
                internals.disable_transforms(),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                yield
        except Exception as error:
            self._fatal_error = f"MC dropout could not gather sharded parameters: {describe_error(error)}"
            raise MCDropoutError(self._fatal_error) from error

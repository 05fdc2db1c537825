"""The consumer that makes a pool's gallery show its picks.

The picks are known only after the ranks are merged. So the few that are shown are scored a second time, and no
thumbnails are stored for the rest of the pool.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import override

from torch import Tensor

from lightning_mcdu.errors import describe_error
from lightning_mcdu.metric.thumbnails import MAX_THUMBNAIL_COUNT
from lightning_mcdu.record import RunInfo
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.scoring.consumers import BatchConsumer, MergeContext, SampleBlock
from lightning_mcdu.scoring.evaluator import join_outputs
from lightning_mcdu.scoring.metrics import MetricConsumer


class PickGalleryConsumer(BatchConsumer):
    """Replaces the queue's thumbnails with those of the picks. If they cannot be loaded again, the queue's remain.

    Args:
        make_metrics: Returns a new metric for each output, whose queue has the given length.
        score_again: Feeds consumers with this rank's samples among the given values of ``SampleBlock.index``.
            Returns whether the model still has the weights that scored the pool.
    """

    def __init__(
        self,
        make_metrics: Callable[[int], Mapping[str, MetricConsumer]],
        score_again: Callable[[Tensor, Sequence[BatchConsumer]], bool],
    ) -> None:
        self._make_metrics = make_metrics
        self._score_again = score_again
        self._has_images = False

    @override
    def update(self, block: SampleBlock) -> None:
        self._has_images |= block.images is not None

    @override
    def compute(self, result: UncertaintyResult, context: MergeContext) -> UncertaintyResult:
        has_thumbnails = self._has_images or any(output.gallery for output in result.outputs.values())
        if not any(context.ranks.gather(has_thumbnails)):
            return result
        picks = result.picks[:MAX_THUMBNAIL_COUNT]
        metrics = self._make_metrics(MAX_THUMBNAIL_COUNT)
        has_same_weights = False
        cause = None
        try:
            index = picks if context.provisional_index is None else context.provisional_index[picks]
            has_same_weights = self._score_again(index, list(metrics.values()))
        except Exception as error:  # the scores and the picks remain valid
            cause = describe_error(error)
        outcomes = context.ranks.gather((cause, has_same_weights))
        if cause := next((cause for cause, _ in outcomes if cause), None):
            return join_outputs([_add_fallback(output, cause) for output in result.outputs.values()])
        keeps_maps = all(has_same_weights for _, has_same_weights in outcomes)
        rescored = {name: metric.compute_result(RunInfo(), context) for name, metric in metrics.items()}
        return join_outputs([_set_gallery(each, rescored[name], keeps_maps) for name, each in result.outputs.items()])


def _set_gallery(output: UncertaintyResult, rescored: UncertaintyResult, keeps_maps: bool) -> UncertaintyResult:
    """Return ``output`` with the thumbnails of ``rescored``, in the order of its picks."""
    if not rescored.gallery:
        return output
    available = rescored.queue[: len(next(iter(rescored.gallery.values())))]
    is_match = output.picks[:MAX_THUMBNAIL_COUNT, None] == available
    rows = is_match[is_match.any(1).cumprod(0).bool()].nonzero()[:, 1]  # of the longest prefix with thumbnails
    if not len(rows):
        return _add_fallback(output, "the first pick could not be scored again")
    gallery = {name: layer[rows] for name, layer in rescored.gallery.items() if keeps_maps or name == "image"}
    if len(gallery) < len(rescored.gallery):
        output = _add_fallback(output, "no maps, since the weights were swapped after the pool was scored")
    return replace(output, gallery=gallery, info=replace(output.info, gallery_ranking="picks"))


def _add_fallback(output: UncertaintyResult, cause: str) -> UncertaintyResult:
    fallbacks = (*output.info.fallbacks, f"gallery of the picks: {cause}")
    return replace(output, info=replace(output.info, fallbacks=fallbacks))

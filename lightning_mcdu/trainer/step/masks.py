"""For a masked loss beside an unmasked metric, which would count the placeholders of missing labels."""

from dataclasses import replace

from lightning_mcdu.trainer.step.criteria import Criterion
from lightning_mcdu.trainer.step.graph import get_batch_paths
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.subgraph import reject_on_error


@reject_on_error
def find_placeholder_masks(output: Output) -> list[Criterion]:
    """Return the criteria that leave out some labels of the others, all of which have one value."""
    part, *other_parts = output.parts
    if other_parts or len(set(map(_describe_mask, part.criteria))) < 2:
        return []
    labels, is_labelled = part.read_target(-1), part.find_labelled()

    def count_omitted_values(criterion: Criterion) -> int:
        is_omitted = ~replace(part, criteria=(criterion,)).find_labelled()
        if criterion.ignore_index is not None:
            is_omitted |= labels == criterion.ignore_index
        return len(labels[is_labelled & is_omitted].unique())

    return [each for each in part.criteria if count_omitted_values(each) == 1]


def select_masks(output: Output, training_outputs: list[Output]) -> Output:
    """Return ``output`` with only those of ``find_placeholder_masks`` that its head's training loss applies too."""
    trained = (each.parts[0] for each in training_outputs if each.root.head is output.root.head)
    masks = {_describe_mask(part.criteria[0]) for part in trained if part.criteria}
    criteria = tuple(each for each in find_placeholder_masks(output) or () if _describe_mask(each) in masks)
    if not criteria:
        return output
    ignore_index = criteria[0].ignore_index if criteria[0].is_direct else None
    return replace(output, parts=(replace(output.parts[0], criteria=criteria),), ignore_index=ignore_index)


def _describe_mask(criterion: Criterion) -> object:
    return get_batch_paths([criterion.term.value]), criterion.is_direct, criterion.ignore_index

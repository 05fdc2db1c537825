"""The text of the warnings about a result."""

from collections.abc import Iterator, Mapping, Sequence

from lightning_mcdu.record import Record, RunInfo

NO_STOCHASTIC_LAYERS = (
    "MC dropout found no stochastic layers, so all passes are the same. Train the model with dropout at a rate above "
    "0. If it has some, check that it is not pinned to training=False, traced or exported."
)
_MAX_LISTED_INDICES = 10


def list_result_warnings(result: Record, unreadable_causes: Mapping[int, str]) -> Iterator[str]:
    """Yield a warning for each defect of ``result``. ``unreadable_causes`` has the error of each unreadable sample."""
    info = result.info
    if info.blocked and not result.stochastic:
        yield (
            f"MC dropout could not enable the noise of {info.blocked[0].module!r}, since train mode would change more "
            "than that, so all passes are the same. `info.blocked` lists all such layers."
        )
    elif not result.stochastic:
        yield (
            f"{NO_STOCHASTIC_LAYERS} There is no BALD or queue, and only rules that need no disagreement give picks. "
            "`add_dropout=0.2` applies dropout before the last layer, in the passes only."
        )
    if any(output.info.num_non_finite for output in result.outputs.values()):
        yield "MC dropout left out samples with non-finite outputs. `num_non_finite` and the report count them."
    if info.unreadable:
        yield (
            f"MC dropout left out the unreadable samples {_format_indices(info.unreadable)}{describe_dataset(info)}. "
            f"The first raised {unreadable_causes[info.unreadable[0]]}"
        )
    invalid_labels = sorted({index for output in result.outputs.values() for index in output.info.invalid_labels})
    if invalid_labels:
        yield (
            f"MC dropout did not use the labels of the samples {_format_indices(invalid_labels)}"
            f"{describe_dataset(info)}, which are out of range. If they mark samples without a label, set "
            "`ignore_index`."
        )


def describe_missing_target(batch_description: str) -> str:
    """Return the warning for a batch in which a target was expected and none was found."""
    return (
        f"MC dropout found no target in a batch, which is {batch_description}, so there is no accuracy, cross-tab or "
        "calibration. Pass `target_fn=lambda batch: ...` if it has labels."
    )


def describe_dataset(info: RunInfo) -> str:
    """Return the phrase that names the dataset in a message, with a leading space, or "" if it has no name."""
    return f" of the set {info.name!r}" if info.name else ""


def _format_indices(indices: Sequence[int]) -> str:
    listed = ", ".join(map(str, indices[:_MAX_LISTED_INDICES]))
    omitted_count = len(indices) - _MAX_LISTED_INDICES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed

"""The first section of the report: the main results and the warnings, for each output."""

from collections.abc import Iterator, Sequence

from lightning_mcdu.record import Record
from lightning_mcdu.reporting import verdict
from lightning_mcdu.reporting.cells import escape_text, format_number
from lightning_mcdu.reporting.comparison import describe_comparison
from lightning_mcdu.reporting.detection import describe_box_findings
from lightning_mcdu.reporting.layout import format_entry, wrap_paragraph
from lightning_mcdu.reporting.terms import filter_defined_columns, get_element_name, get_task_terms, has_uncertainty

_TITLE = "MC-dropout uncertainty report"
_MAX_NAME_LENGTH = 60
_MAX_WARNING_INDICES = 10
_MAX_RANKED_INDICES = 5


def describe_findings(record: Record) -> Iterator[str]:
    """Yield the title and the findings. Those of one output fit on a TensorBoard card."""
    info = record.info
    progress = [f"{key} {value}" for key, value in (("epoch", info.epoch), ("step", info.step)) if value is not None]
    subtitle = ", ".join([escape_text(info.name, _MAX_NAME_LENGTH), *progress] if info.name else progress)
    yield from wrap_paragraph(f"{_TITLE}: {subtitle}" if subtitle else _TITLE)
    if record.secondary_outputs:
        name = escape_text(info.output_name, _MAX_NAME_LENGTH)
        yield from format_entry("Output", f"'{name}' ({info.task}), the primary one of {len(record.outputs)}.")
    yield from _describe_output(record)
    yield from describe_comparison(record)
    for name, output in record.secondary_outputs.items():
        yield ""
        yield f"Secondary output '{escape_text(name, _MAX_NAME_LENGTH)}' ({output.info.task})"
        yield from _describe_output(output)


def _describe_output(record: Record) -> Iterator[str]:
    for warning in _list_warnings(record):
        yield from format_entry("WARNING", warning)
    yield from _describe_quality(record)
    yield from describe_box_findings(record)
    yield from _describe_uncertainty(record)


def _list_warnings(record: Record) -> Iterator[str]:
    info = record.info
    if not record.stochastic:
        yield "Found no stochastic layers: all passes are the same, so there is no epistemic score or queue."
    if info.num_non_finite:
        yield f"{info.num_non_finite:,} left out for non-finite (NaN or infinite) outputs."
    if info.unreadable:
        yield f"{len(info.unreadable):,} left out as unreadable: {_format_indices(info.unreadable)}"
    if info.invalid_labels:
        indices = _format_indices(info.invalid_labels)
        yield f"{len(info.invalid_labels):,} with a label out of range, not used: {indices}"


def _format_indices(index: Sequence[int], max_count: int = _MAX_WARNING_INDICES, suffix: str = ", in meta.json") -> str:
    remainder = f" and {len(index) - max_count:,} more{suffix}" if len(index) > max_count else ""
    return f"index {', '.join(map(str, index[:max_count]))}{remainder}."


def _describe_quality(record: Record) -> Iterator[str]:
    summary = record.summary
    if "accuracy" in summary:
        count = int(summary["num_correct"] + summary["num_incorrect"])
        calibration = f", with a calibration error (ECE) of {summary['ece']:.1%}" if "ece" in summary else ""
        accuracy = f"{summary['accuracy']:.2%} of {count:,} {get_element_name(record)}"
        yield from format_entry("Accuracy", f"{accuracy}{calibration}.")
        yield from format_entry("IoU", verdict.assess_overlap(record))
        if summary["num_correct"] and summary["num_incorrect"]:
            yield from format_entry("Mistakes", verdict.assess_entropy(record))
    if "rmse" in summary:
        yield from format_entry("RMSE", format_number(summary["rmse"]))
        if has_uncertainty(record):
            yield from format_entry("Errors", verdict.assess_variance(record))
    names = {"novelty_auroc": "novelty", "ood_auroc": get_task_terms(record).epistemic_name}
    if aurocs := [f"{summary[key]:.3f} by {name}" for key, name in names.items() if key in summary]:
        yield from format_entry("Shift", f"AUROC against validation: {', '.join(aurocs)}; 0.5 is a guess.")


def _describe_uncertainty(record: Record) -> Iterator[str]:
    terms = get_task_terms(record)
    means = [
        f"{format_number(record.summary[name])} {part}"
        for name, part in zip(terms.parts, ("total", "aleatoric", "epistemic"), strict=True)
        if name in record.summary and filter_defined_columns(record, [name])
    ]
    if means:
        yield from format_entry("Uncertainty", f"{', '.join(means)}: the mean {terms.measure}.")
    label, index = ("Label next", record.picks) if record.info.role == "pool" else ("Inspect", record.queue)
    if len(index):
        yield from format_entry(label, _format_indices(index.tolist(), _MAX_RANKED_INDICES, suffix=""))

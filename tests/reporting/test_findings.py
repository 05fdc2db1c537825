"""The first lines of the report."""

from dataclasses import replace

import pytest
import torch
from scored_sets import RESULT_KINDS, add_run_info, make_result, replace_info, score_passes

TOO_SMALL = "difference too small to tell"


def get_finding_lines(result):
    return [" ".join(line.split()) for line in result.report().split("\n\n")[0].splitlines()]


def update_summary(result, **values):
    return replace(result, summary={**result.summary, **values})


def get_comparison_verdict(result, name):
    (line,) = (line for line in get_finding_lines(result) if line.startswith(f"{name} "))
    return line.split(" ", 3)[3]


def test_the_report_opens_with_its_findings():
    result = add_run_info(make_result())
    summary, lines = result.summary, get_finding_lines(update_summary(result, dropout_off_nll=9.5))
    assert lines[1].startswith(f"Accuracy {summary['accuracy']:.2%} of 40 samples")
    assert "uncertain on its mistakes" in lines[2]
    assert any(f"{summary['bald']:.4f} epistemic" in line for line in lines)
    assert any(f"index {result.queue[0]}, {result.queue[1]}," in line for line in lines)
    assert f"nll {summary['nll']:.4f} 9.5000 averaged" in lines


@pytest.mark.parametrize("kind", RESULT_KINDS)
def test_the_findings_fit_on_a_card(kind):
    result = replace_info(make_result(kind), num_non_finite=5, unreadable=tuple(range(5000)), invalid_labels=(8, 21))
    compared = {f"dropout_off_{name}": 0.5 for name in ("accuracy", "nll", "ece", "error_auroc", "rmse")}
    lines = get_finding_lines(update_summary(result, **compared))
    assert len(lines) <= 20  # TensorBoard's card shows 29
    assert "5,000 left out as unreadable: index 0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 4,990 more" in " ".join(lines)
    assert "WARNING 2 with a label out of range, not used: index 8, 21." in lines
    assert any("Does it help?" in line for line in lines) == (
        kind not in ("unlabelled", "empty", "adaptive", "no_dropout")
    )


@pytest.mark.parametrize(
    ("kind", "name", "higher_is_better"),
    [
        ("multiclass", "accuracy", True),
        ("multiclass", "nll", False),
        ("multiclass", "ece", False),
        ("multiclass", "error_auroc", True),
        ("multiclass", "ood_auroc", True),
        ("segmentation", "accuracy", True),
        ("tokens", "nll", False),
        ("regression", "rmse", False),
    ],
)
def test_which_is_better_depends_on_the_direction_and_the_evidence(kind, name, higher_is_better):
    def compute_verdict(size, factor):
        result = make_result(kind, size)
        averaged = result.summary.get(name, 0.7)
        return get_comparison_verdict(
            update_summary(result, **{name: averaged, f"dropout_off_{name}": averaged * factor}), name
        )

    assert compute_verdict(3000, 0.8 if higher_is_better else 1.2) == "averaged"
    assert compute_verdict(3000, 1.2 if higher_is_better else 0.8) == "dropout off"
    assert compute_verdict(3000, 1.002) == compute_verdict(3000, 1) == compute_verdict(8, 1.2) == TOO_SMALL


def test_equally_good_predictions_rarely_differ_significantly():
    """Both are the same logits with independent noise."""
    torch.manual_seed(0)
    is_significant = []
    for _ in range(25):
        logits = 2 * torch.randn(300, 4)
        target = logits.softmax(1).multinomial(1)[:, 0]
        first, second = (score_passes((logits + 0.3 * torch.randn(300, 4))[None], target) for _ in range(2))
        names = ("accuracy", "nll", "ece", "error_auroc")
        both = update_summary(first, **{f"dropout_off_{name}": second.summary[name] for name in names})
        is_significant += [get_comparison_verdict(both, name) != TOO_SMALL for name in names]
    assert sum(is_significant) <= 0.05 * len(is_significant)

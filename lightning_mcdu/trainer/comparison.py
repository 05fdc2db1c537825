"""Comparison of the pool's or a probe's result with those of the validation sets."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lightning_mcdu.active.pool import add_validation_scores
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.diagnostics import compute_ood_scores
from lightning_mcdu.reporting.advice import compute_shift_tests
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.scoring.evaluator import join_outputs


def compare_with_validation(result: UncertaintyResult, validation: Sequence[UncertaintyResult]) -> UncertaintyResult:
    """Check that each output has the classes of validation, and add out-of-distribution scores for a probe."""
    outputs = []
    for name, output in result.outputs.items():
        references = [each.outputs[name] for each in validation if len(each.outputs.get(name, ()))]
        outputs.append(_compare_output(output, references) if len(output) and references else output)
    return join_outputs(outputs)


def _compare_output(result: UncertaintyResult, validation: Sequence[UncertaintyResult]) -> UncertaintyResult:
    if all(result.info.num_classes != each.info.num_classes for each in validation):
        raise MCDropoutError(
            f"The model predicts {result.info.num_classes} classes here, but {validation[0].info.num_classes} in "
            "validation. Give this set's batches the layout of the validation batches, which `forward_fn` reads."
        )
    result = add_validation_scores(result, validation[0])
    if result.info.role != "probe":
        return result
    summary = dict(result.summary)
    if result.stochastic:
        auroc, fpr = compute_ood_scores(torch.cat([each.epistemic for each in validation]), result.epistemic)
        summary |= {"ood_auroc": float(auroc), "ood_fpr95": float(fpr)}
    if all("dropout_off_entropy" in each.columns for each in (result, *validation)):
        in_distribution = torch.cat([each.dropout_off_entropy for each in validation])
        summary["dropout_off_ood_auroc"] = float(compute_ood_scores(in_distribution, result.dropout_off_entropy)[0])
    if "novelty" in result.columns and (novelty := [each.novelty for each in validation if "novelty" in each.columns]):
        summary["novelty_auroc"] = float(compute_ood_scores(torch.cat(novelty), result.novelty)[0])
    tables = {**result.tables, "shift_tests": compute_shift_tests(result, validation)}
    return replace(result, summary=summary, tables=tables)

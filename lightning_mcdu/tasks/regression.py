"""The regression task, which reports variances instead of entropies, and errors instead of a cross-tab."""

import math
from statistics import NormalDist
from typing import Any, override

import torch
from torch import Tensor
from torch.distributions import Normal

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.decomposition import GaussianMoments
from lightning_mcdu.functional.diagnostics import COVERAGE_LEVELS, RATIO_BINS, compute_ratio_bins, compute_risk_coverage
from lightning_mcdu.tasks.base import Columns, Summary, Task, compute_means, have_equal_squeezed_shapes, read_output
from lightning_mcdu.tasks.paired import estimate_mean_difference_error
from lightning_mcdu.tasks.scorer import (
    BatchScores,
    BlockScorer,
    Reduction,
    ScorerInputs,
    compute_score_mask,
    merge_faults,
)

_VARIANCES = ("epistemic_variance", "aleatoric_variance", "predictive_variance")
_Z_SCORES = {f"coverage_{level}": NormalDist().inv_cdf(0.5 + level / 200) for level in COVERAGE_LEVELS}


class Regression(Task):
    """Real values of any shape, with or without a predicted variance."""

    name = "regression"
    float_columns = (*_VARIANCES, "pred", "target", "squared_error", "dropout_off_squared_error")
    int_columns = ("num_elements", "num_labelled", *_Z_SCORES)
    epistemic_columns = ("epistemic_variance",)
    finite_column = "predictive_variance"

    @override
    def extract_prediction(self, output: Any) -> Tensor:
        """Return the mean and, if there is one, the variance, stacked on a new last axis."""
        if isinstance(output, Normal):
            output = output.mean, output.scale.to(torch.promote_types(output.scale.dtype, torch.float32)).square()
        if isinstance(output, tuple | list) and len(output) == 2 and not hasattr(output, "logits"):
            mean, variance = map(read_output, output)
            if have_equal_squeezed_shapes(variance.shape, mean.shape):
                variance = variance.reshape(mean.shape)
            elif variance.ndim > mean.ndim or any(
                variance_size not in (1, size)
                for variance_size, size in zip(variance.shape[::-1], mean.shape[::-1], strict=False)
            ):
                raise MCDropoutError(
                    f"A variance shaped {list(variance.shape)} does not fit a mean shaped {list(mean.shape)}. Return "
                    "`(mean, variance)` in shapes that broadcast, or pick the prediction in `forward_fn`."
                )
            return torch.stack([mean, variance.expand_as(mean)], -1)
        return read_output(output)[..., None]

    @override
    def needs_tally(self, outputs: Tensor) -> bool:
        """With one value a sample, the columns hold its error and variance. Several go into a histogram."""
        return outputs.shape[2:-1].numel() > 1

    @override
    def create_scorer(self, outputs: Tensor, inputs: ScorerInputs) -> BlockScorer:
        return _RegressionScorer(outputs, inputs, self.reduction)

    @override
    def summarise(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary, Columns]:
        columns = {name: stored[name] for name in _VARIANCES[: 3 if num_outputs == 2 else 1]}
        summary = compute_means(columns)
        counts = stored["num_labelled"].double()
        is_scalar = bool((stored["num_elements"] == 1).all())
        if is_scalar:
            columns["pred"] = stored["pred"]
        if not counts.any():
            return columns, summary, {}
        if is_scalar:
            columns["target"] = stored["target"].where(counts > 0, torch.nan)
        squared_error = stored["squared_error"].double()
        columns["error"] = (squared_error / counts).sqrt().float()
        summary["rmse"] = float((squared_error.sum() / counts.sum()).sqrt())
        summary |= {name: float(stored[name].sum() / counts.sum()) for name in _Z_SCORES}
        order = stored["predictive_variance"].argsort(stable=True)
        curve = compute_risk_coverage(counts[order], squared_error[order])
        curve[:, 1].sqrt_()
        tables = {"risk_coverage": curve}
        if tally is not None and tally.any():
            tables["error_ratios"] = tally.double()
        return columns, summary, tables

    @override
    def summarise_dropout_off(self, stored: Columns, tally: Tensor | None, num_outputs: int) -> tuple[Columns, Summary]:
        rmse = float((stored["dropout_off_squared_error"].double().sum() / stored["num_labelled"].sum()).sqrt())
        return {}, {"dropout_off_rmse": rmse} if math.isfinite(rmse) else {}

    @override
    def estimate_paired_errors(self, stored: Columns) -> Summary:
        squared_errors = [stored[name].double() for name in ("squared_error", "dropout_off_squared_error")]
        summed_rmse = sum(float((values.sum() / stored["num_labelled"].sum()).sqrt()) for values in squared_errors)
        mse_error = estimate_mean_difference_error(squared_errors[0], squared_errors[1], stored["num_labelled"])
        return {"rmse": mse_error / summed_rmse if summed_rmse else 0.0}  # since a - b = (a² - b²) / (a + b)


class _RegressionScorer(BlockScorer):
    """Scores outputs as ``Regression.extract_prediction`` returns them: ``[passes, samples, ..., 1 or 2]``."""

    def __init__(self, outputs: Tensor, inputs: ScorerInputs, reduction: Reduction) -> None:
        shape = outputs.shape[1:-1]
        target = inputs.target
        if not shape or outputs.shape[-1] > 2:
            raise MCDropoutError(
                "Passes must be shaped [passes, batch, ...], and chunks of them need a last axis that holds the mean "
                f"and any variance, as `task.extract_prediction` returns it; got {list(outputs.shape)}."
            )
        if target is not None and not have_equal_squeezed_shapes(target.shape, shape):
            raise MCDropoutError(
                f"Targets shaped {list(target.shape)} do not fit predictions shaped {list(shape)}. Reshape one in "
                "`target_fn` or `forward_fn`; return a mean and a variance as a tuple or a `Normal`."
            )
        pass_shape = (outputs.shape[-1], shape[0], shape[1:].numel())
        super().__init__(outputs, pass_shape, outputs.shape[-1], dict.fromkeys(_VARIANCES, reduction))
        self._moments = {block_index: GaussianMoments() for block_index in range(len(self.blocks))}
        self._target = None if target is None else target.reshape(-1, self.num_elements)
        self._dropout_off = None if inputs.dropout_off is None else self.arrange_outputs(inputs.dropout_off[None])[0, 0]
        self._inputs = inputs
        self._ratio_bins = None  # [samples, elements]; -1 without a label
        if target is not None and self.num_elements > 1:
            self._ratio_bins = outputs.new_empty(self.num_samples, self.num_elements, dtype=torch.int16)

    @override
    def arrange_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(*outputs.shape[:2], -1, outputs.shape[-1]).movedim(-1, 1)

    @override
    def allocate_sums(self, block_index: int, outputs: Tensor) -> None:
        self._moments[block_index].allocate(outputs[0, 0], with_variances=outputs.shape[1] == 2)

    @override
    def accumulate_passes(self, block_index: int, outputs: Tensor, compact: bool) -> None:
        variances = outputs[:, 1] if outputs.shape[1] == 2 else None
        if variances is not None:
            message = "The model returned a negative variance. If it is a log-variance, take `exp` in `forward_fn`."
            merge_faults(self.faults, {message: (variances < 0).any()})
        self._moments[block_index].add(outputs[:, 0], variances)

    @override
    def score_block(self, block_index: int) -> Columns:
        block = self.blocks[block_index]
        mean, aleatoric, epistemic = self._moments.pop(block_index).finish()
        total = aleatoric + epistemic
        pred = mean[:, 0]
        columns = {"pred": pred, "num_elements": torch.full_like(pred, block.shape[1], dtype=torch.int32)}
        score_mask = None
        if self._target is not None:
            target = block.select(self._target).to(mean.dtype)
            is_labelled = target.isfinite()
            squared_error = (target - mean).square()
            columns |= {"target": target[:, 0], "squared_error": squared_error.where(is_labelled, 0).sum(-1)}
            columns |= {name: (squared_error <= z * z * total).sum(-1) for name, z in _Z_SCORES.items()}
            columns["num_labelled"] = is_labelled.sum(-1)
            if self._ratio_bins is not None:
                block.select(self._ratio_bins).copy_(compute_ratio_bins(squared_error / total).where(is_labelled, -1))
            if self._dropout_off is not None:
                squared_error = (target - block.select(self._dropout_off)).square()
                columns["dropout_off_squared_error"] = squared_error.where(is_labelled, 0).sum(-1)
            score_mask = compute_score_mask(is_labelled, None) if self.num_elements > 1 else None
        variances = (epistemic.flatten(), aleatoric.flatten(), total.flatten())
        return columns | self.reduce_elements(dict(zip(_VARIANCES, variances, strict=True)), score_mask, block)

    @override
    def finish(self) -> BatchScores:
        scores = super().finish()
        if self._ratio_bins is None:
            return scores
        is_finite = scores.columns[Regression.finite_column].isfinite()
        tally = is_finite.new_zeros(self._inputs.num_tallies, RATIO_BINS, dtype=torch.int64)
        for block in self.blocks:  # only now is it known whether all blocks of a large sample are finite
            entries = block.select(self._ratio_bins).long()
            weights = (is_finite[block.samples, None] & (entries >= 0)).long()
            entries.clamp_min_(0)
            if self._inputs.tally_indices is not None:
                entries.add_(self._inputs.tally_indices[block.samples, None], alpha=RATIO_BINS)
            tally.view(-1).scatter_add_(0, entries.flatten(), weights.flatten())
        return scores._replace(tally=tally)

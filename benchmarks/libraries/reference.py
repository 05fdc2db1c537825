"""A hand-written MC dropout loop, independent of the package."""

import torch
from torch import nn
from torch.special import entr

from benchmarks.libraries.case import NO_LABEL


@torch.no_grad()
def compute_reference_scores(case, module, batches, num_passes):
    """Return the validation scores and the pool's uncertainty, from train mode with frozen batch statistics."""
    module.train()
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
    scored = []
    for batch in batches:
        outputs, targets = zip(*(case.predict(module, batch) for _ in range(num_passes)), strict=True)
        passes, target = torch.stack(outputs).as_subclass(torch.Tensor).double(), targets[0].as_subclass(torch.Tensor)
        score = score_values if target.is_floating_point() else score_classes
        labelled, uncertainty, errors = score(passes, target)
        pool_mask = case.pool_mask(batch) if case.pool_mask else torch.ones_like(labelled)
        name = "epistemic_variance" if target.is_floating_point() else "bald"
        per_sample = {
            name: compute_sample_means(uncertainty, labelled),
            "pool": compute_sample_means(uncertainty, pool_mask),
        }
        scored.append({key: values[labelled] for key, values in errors.items()} | per_sample)
    scores = {key: torch.cat([batch_scores[key] for batch_scores in scored]).mean().item() for key in scored[0]}
    if "squared_error" in scores:
        scores["rmse"] = scores.pop("squared_error") ** 0.5
    return scores | {"num_samples": sum(len(batch_scores["pool"]) for batch_scores in scored)}


def score_classes(logits, target):
    probs = logits.softmax(-1)
    mean = probs.mean(0)
    bald = entr(mean).sum(-1) - entr(probs).sum(-1).mean(0)
    nll = -mean.gather(-1, target.clamp(min=0)[..., None])[..., 0].log()
    return target != NO_LABEL, bald, {"accuracy": (mean.argmax(-1) == target).double(), "nll": nll}


def score_values(passes, target):
    return target.isfinite(), passes.var(0, correction=0), {"squared_error": (passes.mean(0) - target) ** 2}


def compute_sample_means(values, mask):
    """Return each sample's mean over the elements in ``mask``, or over all elements if its mask is empty."""
    values, mask = values.reshape(len(values), -1), mask.reshape(len(values), -1)
    mask = mask | ~mask.any(1, keepdim=True)
    return (values * mask).sum(1) / mask.sum(1)

"""Factories for results of every kind, for the reporting tests."""

from dataclasses import replace

import torch

from lightning_mcdu.metric import MCDropoutUncertainty
from lightning_mcdu.record import Site

TASKS = {  # the shapes of one sample's output and target
    "multiclass": ((4,), ()),
    "binary": ((), ()),
    "multilabel": ((4,), (4,)),
    "segmentation": ((4, 5, 6), (5, 6)),
    "tokens": ((7, 4), (7,)),
    "regression": ((), ()),
}
RESULT_KINDS = (
    *TASKS,
    "unlabelled",
    "partly_labelled",
    "vector_regression",
    "one_sample",
    "empty",
    "adaptive",
    "no_dropout",
)
SPECIAL_TEXTS = (
    "=1+1",
    '+cmd|" /C calc"!A0',
    "-2+3",
    " @SUM(A1)",
    "\t=1",
    "a;=1",
    "\uff1d1",
    'a,"b"',
    "two\nlines\r# title",
    "nul\x00",
    "",
    "猫 é 🙂",
    "file\udcff",
    str(10**30),
    "*a* _b_ `c` \\",
    "a | b",
    "```",
    "![x](y.png) [z](u)",
    "<b>&amp;</b><!--",
    "$\\x$",
)


def replace_info(result, **info):
    return replace(result, info=replace(result.info, **info))


def score_passes(preds, target=None, task=None, **settings):
    metric = MCDropoutUncertainty(task, head="logits", **settings)
    metric.update(preds, target, index=3 * torch.arange(len(preds[0][0] if isinstance(preds, tuple) else preds[0])))
    return metric.result()


def make_result(kind="multiclass", size=40, **settings):
    """Return a result whose indices are the multiples of 3, so that they differ from the rows."""
    torch.manual_seed(0)
    if kind == "empty":
        return MCDropoutUncertainty().result()
    if kind == "vector_regression":
        return score_passes(torch.randn(5, size, 3), torch.randn(size, 3), "regression")
    task = kind if kind in TASKS else "multiclass"
    size = 1 if kind == "one_sample" else size
    output, labels = TASKS[task]
    preds = 2 * torch.randn(size, *output) + torch.randn(5, size, *output)
    if task == "regression":
        return score_passes((preds, torch.rand(5, size)), preds[0] + torch.randn(size), task, **settings)
    target = torch.randint(2 if task in ("binary", "multilabel") else 4, (size, *labels))
    if kind == "partly_labelled":
        target[::2] = -100
    if kind == "no_dropout":
        result = replace_info(score_passes(preds[:1].expand_as(preds), target, top_k=0), sites=())
        epistemic_keys = ("bald", "top_variance", "flip_rate")
        return replace(
            result, summary={key: value for key, value in result.summary.items() if key not in epistemic_keys}
        )
    result = score_passes(preds, None if kind == "unlabelled" else target, task, **settings)
    if kind == "adaptive":
        columns = {**result.columns, "passes": torch.tensor([4, 30]).repeat(size // 2)}
        summary = {"num_samples": float(size), "seconds": 0.5, "passes": 17.0}
        return replace(replace_info(result, adaptive=True), columns=columns, summary=summary, tables={})
    return result


def add_run_info(result, **info):
    run = {"name": "val", "role": "val", "epoch": 2, "step": 300, "num_available": 1000, "seed": 77, "path": "loop"}
    run |= {"head_detected": True, "sites": (Site("net.1", "dropout", 0.25),), "masks": "per sample"}
    return replace(replace_info(result, **run | info), summary={**result.summary, "seconds": 1.5})


def make_special_text_result():
    """Return a result in which sample i has rank i, and ``HOSTILE[i]`` as its id, preview, prediction and label."""
    count = len(SPECIAL_TEXTS)
    logits = 9 * torch.eye(count)
    scale = torch.linspace(0.1, 0.9, count)[:, None]
    result = score_passes(
        torch.stack([logits, logits * scale]), torch.arange(count), top_k=count, class_names=SPECIAL_TEXTS
    )
    previews = dict(zip(result.index.tolist(), SPECIAL_TEXTS, strict=True))
    return replace(result, id=SPECIAL_TEXTS, previews=previews, queue=result.index, picks=result.index)


def add_gallery(result, maps=False):
    count = len(result.queue)
    gallery = {"image": torch.tensor([10, 200, 30], dtype=torch.uint8)[:, None, None].repeat(count, 1, 5, 6)}
    if maps:
        gallery["pred"] = torch.randint(4, (count, 5, 6))
        gallery |= {"aleatoric": torch.rand(count, 5, 6), "epistemic": torch.zeros(count, 5, 6)}
    return replace(result, gallery=gallery)

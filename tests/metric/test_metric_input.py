"""Invalid input raises an error that names its cause, and leaves the state unchanged."""

import math

import pytest
import torch

from lightning_mcdu import MCDropoutUncertainty

HALVES = torch.full((3, 4, 2), 0.5)
THIRDS = torch.full((3, 4, 3), 1 / 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("task", "ranking"),
        ("head", "softmax"),
        ("head", None),
        *(("temperature", value) for value in (0, -1.0, math.nan, math.inf, "1")),
        ("reduction", "median"),
        *(("top_k", value) for value in (-1, 2.5, True)),
        ("num_picks", -1),
        ("ignore_index", None),
        ("ignore_index", 2**31),
        ("class_names", "ab"),
        ("class_names", {"a", "b"}),
    ],
)
def test_invalid_settings_raise(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        MCDropoutUncertainty(**{name: value})


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, [torch.rand(3)], r"\[passes, batch, ...\]"),
        ({}, [HALVES[:0]], r"\[passes, batch, ...\]"),
        ({}, [HALVES[..., :0]], r"\[passes, batch, ...\]"),
        ({}, [HALVES.long()], "floating-point"),
        ({}, [{"scores": HALVES}], "keys.*scores"),
        ({}, [HALVES[..., None]], "Name the `task`"),
        ({"task": "binary"}, [THIRDS], "one or two outputs"),
        ({"task": "segmentation"}, [HALVES], "height, width"),
        ({"class_names": ["a", "b"]}, [THIRDS], "`class_names` has 2"),
        ({}, [HALVES * 1.2], "contradict head='probs'"),
        ({}, [HALVES * 0], "contradict"),
        ({}, [HALVES + torch.tensor([0.501, -0.501])], "contradict"),
        ({}, [iter([])], r"\[passes, batch, ...\]"),
        ({}, [iter([HALVES, THIRDS])], "one shape"),
        ({"task": "regression"}, [iter([THIRDS])], "task.extract_prediction"),
        ({}, [HALVES + torch.tensor([1, -1])], "contradict"),
        ({}, [torch.full((3, 4), 1.5)], "contradict"),
        ({}, [torch.full((3, 4), -0.1)], "contradict"),
        ({"head": "log_probs"}, [HALVES], "contradict head='log_probs'"),
        ({"head": "log_probs"}, [HALVES * 1e4], "contradict"),
        ({"head": "log_probs"}, [-HALVES * 4], "contradict"),
        ({}, [THIRDS, torch.zeros(3)], "`target`"),
        ({}, [THIRDS, torch.zeros(4, 2)], "do not fit"),
        ({}, [THIRDS, [0, 1, 2, 3]], "from 0 to 2"),
        ({}, [THIRDS, [0, 1, 2, -1]], "ignore_index"),
        ({}, [THIRDS, [0, 1, 2, 0.5]], "whole numbers"),
        ({}, [THIRDS, [0, 1, 2, math.inf]], "whole numbers"),
        ({"task": "binary"}, [HALVES[..., 0], [0, 1, 1, 2.0]], "from 0 to 1"),
        ({}, [HALVES[..., 0], [0, 1, 1, 0.3]], "named `task`"),
        ({}, [THIRDS, THIRDS[0]], "named `task`"),
        ({}, [THIRDS, torch.ones(4, 3)], "multilabel"),
        *(({}, [THIRDS, None, index], "`index`") for index in ([0, 1], [0, 1, 2, -1], [0.0] * 4, [True] * 4)),
        ({"task": "tokens"}, [HALVES, None, None, torch.ones(4, 5)], "`attention_mask`"),
        ({"task": "regression"}, [(HALVES, -HALVES)], "negative variance"),
        ({"task": "regression"}, [(HALVES, THIRDS)], "does not fit a mean"),
        ({"task": "regression"}, [(HALVES, HALVES.transpose(1, 2))], "does not fit a mean"),
        ({"task": "regression"}, [HALVES, torch.zeros(4)], "do not fit"),
    ],
)
def test_invalid_batches_raise(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        MCDropoutUncertainty(**settings).update(*arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("ids", ids) for ids in (["a"], ["a", 1, 2, 3], torch.rand(4), torch.arange(3), "abcd")),
        *(("previews", previews) for previews in (["a"], [0, 1, 2, 3], "abcd")),
        *(("images", images) for images in (torch.rand(4, 8), torch.rand(3, 1, 8, 8))),
        *(("dropout_off", outputs) for outputs in (HALVES, THIRDS[0])),
    ],
)
def test_invalid_update_keywords_raise(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        MCDropoutUncertainty().update(HALVES, **{name: value})


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(("invalid_preds", "message"), [(THIRDS, "earlier batches had 2"), (HALVES * 3, "contradict")])
def test_rejected_batch_leaves_the_state_unchanged(method, invalid_preds, message):
    metric = MCDropoutUncertainty()
    metric.update(HALVES)
    before = metric.result()
    with pytest.raises(ValueError, match=message):
        getattr(metric, method)(invalid_preds)
    assert metric.result() == before


def test_class_names_accepts_a_mapping():
    metric = MCDropoutUncertainty(class_names={1: "dog", 0: "cat"})
    metric.update(torch.full((2, 1, 2), 0.5))
    assert metric.result().info.class_names == ("cat", "dog")

"""A state that version 0.1 saved in the middle of a dataset resumes to the result that version 0.1 computed."""

import gzip
import io
from pathlib import Path

import pytest
import torch
from naive_scores import assert_close
from torch import nn

from lightning_mcdu import MCDropoutUncertainty

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1" / "metric_states.pt.gz"
SAVED = torch.load(io.BytesIO(gzip.decompress(FIXTURE.read_bytes())))


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_v1_state_resumes_to_the_saved_result(saved):
    metric = MCDropoutUncertainty(saved["task"], "logits")
    metric.update(*saved["next_batch"])  # loading replaces this
    nn.ModuleDict({"metric": metric}).load_state_dict(saved["state_dict"])
    metric.update(*saved["next_batch"])
    result = metric.result()
    assert result.summary == pytest.approx(saved["summary"], abs=1e-5)
    for name, expected in (saved["columns"] | saved["tables"]).items():
        assert_close((result.columns | result.tables)[name], expected, atol=1e-5, name=name)
    if saved["task"] != "regression":
        assert result.target_prob.isnan().sum() == 8


def test_v2_tallies_resume_without_an_iou_of_only_the_later_samples():
    """Version 0.2's tally lacks the last two tables: 2 counts for each of the 3 classes, and 2 flags."""
    logits, target = torch.randn(4, 6, 3, 5, 5), torch.randint(3, (6, 5, 5))
    whole, saved, resumed = (MCDropoutUncertainty("segmentation", "logits") for _ in range(3))
    whole.update(logits, target)
    saved.update(logits[:, :4], target[:4])
    saved.tallies[1] = saved.tallies[1][:, :-8]
    saved.persistent(True)
    resumed.load_state_dict(saved.state_dict())
    resumed.update(logits[:, 4:], target[4:])
    expected = {name: table for name, table in whole.result().tables.items() if name != "overlap"}
    torch.testing.assert_close(resumed.result().tables, expected)
    assert "overlap" in whole.result().tables

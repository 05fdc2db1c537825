"""Every route answers for every kind of result."""

import pytest
import torch
from board_runs import BoardClient
from detectors import build_torchvision_detector, make_loader
from tiny_runs import call_seeded, make_mlp
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mcdu import estimate_uncertainty

POINTS = call_seeded(lambda: torch.randn(40, 4))
VOLUMES = call_seeded(lambda: torch.randn(3, 1, 5, 8, 8))
LABELS = POINTS[:, :3].argmax(1)
CASES = {
    "binary": (make_mlp(1), TensorDataset(POINTS, LABELS % 2), {"task": "binary"}),
    "multilabel": (make_mlp(), TensorDataset(POINTS, (POINTS[:, :3] > 0).float()), {"task": "multilabel"}),
    "no dropout": (nn.Linear(4, 3), TensorDataset(POINTS, LABELS), {}),
    "regression without dropout": (nn.Linear(4, 1), TensorDataset(POINTS, POINTS[:, :1]), {"task": "regression"}),
    "vector regression": (make_mlp(), TensorDataset(POINTS, POINTS[:, :3]), {"task": "regression"}),
    "adaptive": (make_mlp(), POINTS.repeat(4, 1), {"adaptive": True, "top_k": 2, "num_passes": 30}),
    "probabilities": (make_mlp(), TensorDataset(POINTS, LABELS), {"keep_predictions": True}),
    "detection": (call_seeded(lambda: build_torchvision_detector("FCOS", 0.2)), make_loader(count=3), {}),
    "volumes": (
        nn.Sequential(nn.Conv3d(1, 4, 1), nn.Dropout(0.3), nn.Conv3d(4, 2, 1)),
        TensorDataset(VOLUMES, (VOLUMES[:, 0] > 0).long()),
        {"task": "segmentation", "keep_predictions": True},
    ),
}


@pytest.mark.filterwarnings("ignore:.*stochastic")
@pytest.mark.parametrize("case", CASES)
def test_every_route_answers(tmp_path, case):
    model, data, settings = CASES[case]
    result = estimate_uncertainty(model, data, **{"num_passes": 4} | settings)
    for step in (1, 2):
        result.save(tmp_path / f"val/epoch=0-step={step}")
    client = BoardClient(tmp_path, set="val", validation="epoch=0-step=2", baseline="epoch=0-step=1")
    overview = client.get_json("overview")
    assert {each["count"] for each in overview["comparison"]["lists"]} == {0}
    for each in overview["lists"]:
        assert client.list_index(list=each["key"])
    for name in overview["scores"]:
        assert client.get_json("samples", sort=name)["samples"][0]["score"] == result.columns[name].max().item()
    assert (overview["lists"][0]["key"] == "queue") == result.stochastic
    if result.stochastic:
        assert client.list_index(list="queue")[: len(result.queue)] == result.queue.tolist()
    sample = client.get_json("sample", index=1)
    assert len(sample["timeline"]) == 2
    if result.maps:
        assert sample["maps"]["layers"]["pred"] == result.maps[1]["pred"][2].flatten().tolist()
    assert len(client.send_request("sheet.csv").text.splitlines()) == 1 + len(result)

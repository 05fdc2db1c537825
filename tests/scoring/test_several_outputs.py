"""A model with several outputs: each is scored from the same passes, logged, exported, and weighed in the picks."""

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_runs import (
    PASS_COUNT,
    Classifier,
    call_seeded,
    make_callback,
    make_dataset,
    make_loader,
    make_trainer,
    noop_step,
)
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mcdu import MCDropoutError, estimate_uncertainty, load_result, sample_passes
from lightning_mcdu.active.epig import compute_epig

X, Y = make_dataset().tensors
DATA = TensorDataset(X, Y, X[:, 3])
TASKS = {"kind": "multiclass", "size": "regression"}


class TwoHeads(nn.Module):
    def __init__(self, dropout=0.4, second_width=1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.Dropout(dropout) if dropout else nn.Identity())
        self.kind = nn.Linear(16, 3)
        self.size = nn.Linear(16, second_width)

    def forward(self, x):
        features = self.body(x)
        return {"kind": self.kind(features), "size": self.size(features).squeeze(1)}


def predict(model, batch):
    return model(batch if isinstance(batch, torch.Tensor) else batch[0])


def get_targets(batch):
    return {"kind": batch[1], "size": batch[2]}


def estimate_outputs(model, data=DATA, **keywords):
    keywords = {"forward_fn": predict, "target_fn": get_targets, "task": TASKS} | keywords
    return estimate_uncertainty(model, data, PASS_COUNT, **keywords)


def test_each_output_is_scored_from_the_same_passes():
    model = call_seeded(TwoHeads)
    passes = sample_passes(model, X, PASS_COUNT)
    result = estimate_outputs(model, batch_size=8)
    assert list(result.outputs) == ["kind", "size"]
    probs = passes["kind"].double().softmax(2).numpy()
    bald = stats.entropy(probs.mean(0), axis=-1) - stats.entropy(probs, axis=-1).mean(0)
    assert result.bald.numpy() == pytest.approx(bald, abs=1e-5)
    size = result.outputs["size"]
    torch.testing.assert_close(size.pred, passes["size"].mean(0))
    assert size.summary["rmse"] == pytest.approx(float((passes["size"].mean(0) - X[:, 3]).square().mean().sqrt()))
    assert size.epistemic_variance.numpy() == pytest.approx(passes["size"].var(0, correction=0).numpy(), rel=1e-4)


def test_a_second_output_costs_no_further_call_of_the_model():
    def count_rows(inputs):
        model = call_seeded(TwoHeads)
        row_counts = []
        model.kind.register_forward_hook(lambda _, args, output: row_counts.append(output.numel() // 3))
        estimate_outputs(model, inputs, target_fn=None, batch_size=21)
        return sum(row_counts)

    assert 0 < count_rows(X.repeat(2, 1)) - count_rows(X) <= (PASS_COUNT + 1) * len(X)


def test_a_plain_task_selects_the_primary_output():
    result = estimate_outputs(call_seeded(TwoHeads), task="regression")
    assert [(name, each.info.task) for name, each in result.outputs.items()] == [
        ("size", "regression"),
        ("kind", "multiclass"),
    ]


def test_a_task_mapping_selects_entries_of_forward():
    model = call_seeded(TwoHeads)
    result = estimate_uncertainty(model, X, PASS_COUNT, task={"size": "regression"})
    assert list(result.outputs) == ["size"]
    torch.testing.assert_close(result.pred, sample_passes(model, X, PASS_COUNT)["size"].mean(0))


def test_a_mapping_with_logits_is_one_output():
    def predict_logits(model, x):
        return {"hidden": x, "logits": model(x)["kind"]}

    result = estimate_uncertainty(call_seeded(TwoHeads), X, forward_fn=predict_logits)
    assert (list(result.outputs), result.info.num_classes) == (["output"], 3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"task": {"colour": "multiclass"}}, r"`task` names the outputs \['colour'\].*'kind', 'size'"),
        ({"target_fn": lambda batch: {"colour": batch[1]}}, r"`target_fn` names the outputs \['colour'\]"),
        ({"task": {}}, "`task`"),
        ({"task": {"kind": "ranking"}}, "`task` must be one of"),
        ({"task": None, "forward_fn": lambda model, batch: {"../a": model(batch[0])["kind"]}}, "output name"),
        ({"task": None}, "`task`"),
    ],
)
def test_bad_names_and_tasks_raise(keywords, message):
    with pytest.raises(MCDropoutError, match=message):
        estimate_outputs(TwoHeads(), **keywords)


def test_added_dropout_acts_before_the_last_layer_of_each_output():
    result = estimate_outputs(TwoHeads(dropout=0), add_dropout=0.3)
    assert [bool((each.epistemic > 0).all()) for each in result.outputs.values()] == [True, True]


class TwoSources(nn.Module):
    """The input's first feature scales the noise of one output, and its second that of the other."""

    def __init__(self, scale):
        super().__init__()
        self.dropout = nn.Dropout(0.5)
        self.scale = scale

    def forward(self, x):
        noise = self.dropout(x[:, :, None].expand(-1, -1, 64)).mean(2) - x
        return {"a": noise[:, 0], "b": self.scale * noise[:, 1]}


@pytest.mark.parametrize("keywords", [{}, {"adaptive": True}])
def test_picks_weigh_all_outputs_at_any_scale(keywords):
    inputs = torch.full((400, 2), 0.1)
    inputs[[3, 7], 0] = 5
    inputs[[11, 19], 1] = 5
    tasks = dict.fromkeys("ab", "regression")
    for scale in (2**-12, 2**12):
        result = estimate_uncertainty(TwoSources(scale), inputs, task=tasks, acquisition="bald", top_k=4, **keywords)
        assert sorted(result.picks.tolist()) == [3, 7, 11, 19]
        assert result.outputs["b"].picks.equal(result.picks)
        assert sorted(result.outputs["b"].queue[:2].tolist()) == [11, 19]


def test_epig_uses_the_joint_distribution_of_all_outputs():
    def compute_joint(inputs):
        passes = sample_passes(model, inputs, PASS_COUNT, masks="shared")
        return torch.einsum("psa,psb->psab", passes["kind"].softmax(2), passes["size"].softmax(2)).flatten(2)

    model = call_seeded(lambda: TwoHeads(second_width=2))
    pool = make_dataset(9, 1).tensors[0]
    result = estimate_outputs(model, pool, task=None, acquisition="epig", validation=X, num_picks=9)
    assert (
        result.picks.tolist() == compute_epig(compute_joint(pool), compute_joint(X)).argsort(descending=True).tolist()
    )


@pytest.mark.filterwarnings(r"ignore:::(pytorch_)?lightning\.")
def test_the_callback_logs_and_exports_every_output(tmp_path):
    probes = {"far": 10 * X}
    callback = make_callback(forward_fn=predict, target_fn=get_targets, task=TASKS, pool=X, probes=probes)
    logger = TensorBoardLogger(tmp_path)
    model = Classifier(call_seeded(TwoHeads), noop_step)
    [logged] = make_trainer(callback, logger=logger).validate(model, make_loader(DATA), verbose=False)
    result = callback.results["val"]
    assert logged["mcdu/val/accuracy"] == pytest.approx(result.summary["accuracy"])
    assert logged["mcdu/val/size/rmse"] == pytest.approx(estimate_outputs(model).outputs["size"].summary["rmse"])
    assert logged["mcdu/far/size/ood_auroc"] > 0.9
    assert callback.results["pool"].info.acquisition == "coverage"
    assert load_result(f"{logger.log_dir}/mcdu/val/epoch=0-step=0") == result
    histograms = EventAccumulator(logger.log_dir).Reload().Tags()["histograms"]
    assert any(tag.startswith("mcdu/val/size/") for tag in histograms)


@pytest.mark.filterwarnings(r"ignore:::(pytorch_)?lightning\.")
def test_the_maps_of_a_secondary_output_are_exported(tmp_path):
    def predict_masks(model, batch):
        masks = model(batch[0])
        return {"kind": masks.mean((2, 3)), "mask": masks}

    net = call_seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 1), nn.Dropout(0.3), nn.Conv2d(4, 3, 1)))
    data = TensorDataset(torch.randn(5, 1, 6, 7), torch.arange(5) % 3)
    tasks = {"kind": "multiclass", "mask": "segmentation"}
    callback = make_callback(forward_fn=predict_masks, task=tasks, keep_predictions=True, export_dir=tmp_path)
    make_trainer(callback).validate(Classifier(net, noop_step), make_loader(data, 2), verbose=False)
    loaded = load_result(tmp_path / "val/epoch=0-step=0")
    assert loaded == callback.results["val"]
    assert [maps["epistemic"].shape for maps in loaded.outputs["mask"].maps.values()] == [(6, 7)] * 5

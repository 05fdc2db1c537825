"""The callback's numbers, for each head and task."""

import pytest
import torch
from sklearn.metrics import roc_auc_score, roc_curve
from tiny_runs import (
    PASS_COUNT,
    Classifier,
    SampleDataset,
    assert_results_close,
    call_seeded,
    compute_reference_scores,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    noop_step,
    sample_reference_passes,
    validate,
)
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mcdu import MCDropoutUncertainty


def test_scores_match_scipy_and_estimate_uncertainty():
    model, callback = Classifier(), make_callback(temperature=1.5, top_k=4)
    fit(model, callback, max_epochs=2)
    result, (inputs, labels) = callback.results["val"], make_dataset().tensors
    expected = compute_reference_scores(model.net, inputs, 1.5)
    for name, values in expected.items():
        assert result.columns[name].tolist() == pytest.approx(values, abs=2e-6)
    assert result.summary["accuracy"] == pytest.approx((expected["pred"] == labels.numpy()).mean())
    assert result.queue.tolist() == result.picks.tolist() == (-expected["bald"]).argsort()[:4].tolist()
    assert (result.info.epoch, result.info.step, result.info.num_passes) == (1, 6, PASS_COUNT)
    assert_results_close(result, estimate(model, temperature=1.5))


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_three_heads_give_the_same_scores(temperature):
    expected = estimate(make_mlp(), temperature=temperature)
    for head, tail in {"logits": nn.Identity(), "probs": nn.Softmax(1), "log_probs": nn.LogSoftmax(1)}.items():
        result = validate(Classifier(make_mlp(3, tail), lambda m, b: m(b[0])), temperature=temperature)["val"]
        assert (result.info.head, result.info.head_detected) == (head, True)
        assert_results_close(result, expected, 1e-4)


class Gaussian(nn.Module):
    def forward(self, x):
        return x[:, 0], x[:, 1].exp()


def _make_conv_net(layer_type, classes):
    return nn.Sequential(layer_type(1, 4, 3, padding=1), nn.Dropout(0.3), layer_type(4, classes, 1))


TASKS = {
    "binary": lambda: (make_mlp(1), torch.randn(11, 4), torch.randint(2, (11,)).float()),
    "multilabel": lambda: (make_mlp(5), torch.randn(11, 4), torch.randint(2, (11, 5))),
    "segmentation": lambda: (_make_conv_net(nn.Conv2d, 3), torch.randn(11, 1, 6, 6), torch.randint(3, (11, 6, 6))),
    "segmentation 3d": lambda: (
        _make_conv_net(nn.Conv3d, 1),
        torch.randn(11, 1, 4, 4, 4),
        torch.randint(2, (11, 1, 4, 4, 4)),
    ),
    "tokens": lambda: (make_mlp(), torch.randn(11, 7, 4), torch.tensor([0, 1, 2, -100])[torch.randint(4, (11, 7))]),
    "regression": lambda: (make_mlp(1), torch.randn(11, 4), torch.randn(11)),
}


@pytest.mark.parametrize("case", TASKS)
def test_each_task_matches_the_metric(case):
    task, (net, inputs, target) = case.split()[0], call_seeded(TASKS[case])
    results = validate(
        Classifier(net, noop_step), make_loader(TensorDataset(inputs, target), 4), task=task, pool=inputs, top_k=3
    )
    metric = MCDropoutUncertainty(task, "logits")
    metric.update(sample_reference_passes(net, inputs), target, dropout_off=net.eval()(inputs))
    assert_results_close(results["val"], metric.result())
    assert results["pool"].info.task == task
    assert len(results["pool"].picks) == 3


def test_regression_with_a_variance():
    net, (inputs, _) = make_mlp(2, Gaussian()), make_dataset().tensors
    result = validate(Classifier(net, noop_step), make_loader(TensorDataset(inputs, inputs[:, 0])), task="regression")[
        "val"
    ]
    mean, variance = sample_reference_passes(net, inputs)
    torch.testing.assert_close(result.epistemic_variance, mean.var(0, correction=0))
    torch.testing.assert_close(result.aleatoric_variance, variance.mean(0))
    assert result.summary["rmse"] == pytest.approx(float((mean.mean(0) - inputs[:, 0]).square().mean().sqrt()))


def test_the_gallery_shows_the_queued_samples_and_their_maps():
    net, inputs, target = call_seeded(TASKS["segmentation"])
    data = [{"image": image, "mask": mask} for image, mask in zip(inputs, target, strict=True)]
    result = validate(Classifier(net, noop_step), make_loader(data, 4, shuffle=True), task="segmentation", top_k=3)[
        "val"
    ]
    shown = inputs[result.queue] - inputs[result.queue].amin((1, 2, 3), keepdim=True)
    shown = 255 * shown / shown.amax((1, 2, 3), keepdim=True)
    torch.testing.assert_close(result.gallery["image"].float(), shown.expand(-1, 3, -1, -1), atol=0.51, rtol=0)
    torch.testing.assert_close(result.gallery["epistemic"].mean((1, 2)), result.bald[result.queue])
    assert "accuracy" in result.summary


def test_probes_get_ood_scores_against_validation():
    results = validate(Classifier(), probes={"far": 2 * make_dataset(30, 1).tensors[0], "split": make_dataset(9, 2)})
    truth, scores = [0] * 21 + [1] * 30, torch.cat([results["val"].bald, results["far"].bald])
    false_alarms, recall, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert results["far"].summary["ood_auroc"] == pytest.approx(roc_auc_score(truth, scores))
    assert results["far"].summary["ood_fpr95"] == pytest.approx(false_alarms[recall >= 0.95][0])
    assert_results_close(results["split"], estimate(make_mlp(), make_dataset(9, 2)))


def test_probes_need_not_hold_what_target_fn_and_id_fn_read():
    data, inputs = (
        SampleDataset(shape=lambda x, y, index: {"x": x, "class": y, "file": f"{index}.png"}),
        make_dataset(5).tensors[0],
    )
    probes = {"tensor": inputs, "mapping": SampleDataset(5, lambda x, y, index: {"x": x})}
    functions = {"target_fn": lambda batch: batch["class"], "id_fn": lambda batch: batch["file"]}
    results = validate(Classifier(step=noop_step), make_loader(data), probes=probes, **functions)
    assert_results_close(results["val"], estimate(make_mlp()))
    for name in probes:
        assert_results_close(results[name], estimate(make_mlp(), inputs))


def test_non_finite_samples_are_counted_and_left_out():
    data, callback = make_dataset(), make_callback()
    data.tensors[0][[0, 9]] = torch.tensor([[torch.nan], [torch.inf]])
    with pytest.warns(UserWarning, match="non-finite") as caught:
        run = fit(model := Classifier(), callback, val=make_loader(data), max_epochs=2)
    result = callback.results["val"]
    assert sum("non-finite" in str(each.message) for each in caught) == 1
    assert run.callback_metrics["mcdu/val/num_non_finite"] == 2
    assert result.index.tolist() == [index for index in range(21) if index not in (0, 9)]
    torch.testing.assert_close(result.bald, estimate(model).bald[result.index])


@pytest.mark.parametrize("settings", [{}, {"acquisition": "batch_bald"}, {"acquisition": "epig"}, {"adaptive": True}])
def test_training_goes_on_when_no_output_is_finite(settings):
    model, callback = (
        Classifier(),
        make_callback(30, pool=make_dataset(400), probes={"probe": make_dataset()}, top_k=1, **settings),
    )
    model.net[2].bias.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="non-finite"):
        run = fit(model, callback, max_epochs=2)
    assert run.callback_metrics["mcdu/pool/num_non_finite"] == 400
    assert not any(len(result) + len(result.picks) for result in callback.results.values())

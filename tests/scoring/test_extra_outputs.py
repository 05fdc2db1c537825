"""What scoring gives besides the scores: probabilities, maps, texts, added dropout, coverage and a temperature."""

import pytest
import torch
from scipy import optimize, special
from tiny_runs import (
    Classifier,
    SampleDataset,
    Stream,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    sample_reference_passes,
    validate,
)
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_mcdu import ActivePool, LabellingProject, MCDropoutError, fit_temperature, load_result, sample_passes

pytestmark = [
    pytest.mark.usefixtures("use_temporary_directory"),
    pytest.mark.filterwarnings(r"ignore:::(pytorch_)?lightning\."),
]

X, Y = make_dataset().tensors


def test_the_mean_probabilities_are_kept():
    result = validate(Classifier(), keep_predictions=True)["val"]
    torch.testing.assert_close(result.probs, sample_reference_passes(make_mlp(), X).softmax(2).mean(0))


@pytest.mark.parametrize("stream", [False, True])
def test_full_size_maps_are_exported(stream):
    net = call_seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 1), nn.Dropout(0.3), nn.Conv2d(4, 3, 1)))
    images, masks = call_seeded(lambda: (torch.randn(5, 1, 120, 7), torch.randint(3, (5, 120, 7))))
    data = TensorDataset(images, masks)
    validate(Classifier(net), make_loader(Stream(data) if stream else data, 2), keep_predictions=True)
    expected = sample_reference_passes(net, images).softmax(2).mean(0).argmax(1)
    for result in (
        load_result("mcdu/val/epoch=0-step=0"),
        estimate(net, data, task="segmentation", keep_predictions=True),
    ):
        for index in range(5):
            assert (result.maps[index]["pred"] == expected[index]).float().mean() > 0.999
            assert float(result.maps[index]["epistemic"].float().mean()) == pytest.approx(
                float(result.bald[index]), rel=1e-2
            )


@pytest.mark.parametrize("keywords", [{}, {"preview_fn": lambda batch: [text.upper() for text in batch["text"]]}])
def test_the_queue_and_the_picks_show_their_texts(keywords):
    rows = SampleDataset(
        shape=lambda x, y, index: {"x": x, "y": y, "file": f"{index}.txt", "text": f"review number {index}"}
    )
    model = Classifier(step=lambda m, b: nn.functional.cross_entropy(m(b["x"]), b["y"]))
    for result in validate(model, make_loader(rows), pool=rows, top_k=3, num_picks=6, **keywords).values():
        for index in torch.cat([result.queue, result.picks]).tolist():
            assert result.previews[index] == (str.upper if keywords else str)(f"review number {index}")


def test_added_dropout_acts_before_the_last_layer_in_the_passes_only():
    plain = call_seeded(lambda: nn.Sequential(nn.Linear(4, 16), nn.Identity(), nn.Linear(16, 3)))
    result = validate(Classifier(plain), add_dropout=0.4, num_passes=600)["val"]
    assert result.summary["bald"] == pytest.approx(estimate(make_mlp(), num_passes=600).summary["bald"], rel=0.05)
    assert result.summary["dropout_off_nll"] == pytest.approx(nn.functional.cross_entropy(plain(X), Y).item())
    assert (result.info.added_dropout, len(result.info.sites)) == (0.4, 1)


def test_shared_masks_give_an_input_one_answer():
    outputs = sample_passes(make_mlp(), X[[3, 5, 3]], masks="shared")
    torch.testing.assert_close(outputs[:, 0], outputs[:, 2])
    torch.testing.assert_close(outputs[:, :1], sample_passes(make_mlp(), X[3:4], masks="shared"))
    torch.testing.assert_close(
        estimate(make_mlp(), X.flip(0), masks="shared").bald.flip(0), estimate(make_mlp(), masks="shared").bald
    )


@pytest.mark.parametrize("way", ["training loader", "active pool", "labelled="])
def test_coverage_avoids_what_is_labelled(way):
    centres = 8 * torch.eye(4)
    inputs = call_seeded(lambda: centres.repeat(30, 1) + 0.3 * torch.randn(120, 4))
    data, labelled = (
        TensorDataset(inputs, torch.zeros(120, dtype=torch.long)),
        [index for index in range(40) if index % 4],
    )
    model = Classifier()
    model.net[2].weight.data.zero_()  # so that all samples are equally doubtful
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.0)
    if way == "labelled=":
        result = estimate(model, inputs[40:], acquisition="coverage", labelled=inputs[labelled], num_picks=1)
    else:
        pool = ActivePool(data, labelled) if way == "active pool" else Subset(data, range(40, 120))
        train = DataLoader(Subset(data, [0] if way == "active pool" else labelled), 16, shuffle=True)
        fit(model, callback := make_callback(pool=pool, num_picks=1), train=train)
        result = callback.results["pool"]
    assert (result.info.acquisition, int(result.picks) % 4) == ("coverage", 0)


def test_a_project_s_samples_go_by_its_ids():
    project = LabellingProject("labels", TensorDataset(X), [f"{index}.png" for index in range(21)], ["a", "b", "c"])
    project.label({"0.png": "a"})
    assert validate(Classifier(), pool=project)["pool"].id == tuple(f"{index}.png" for index in range(1, 21))


def test_a_probe_named_train_is_not_out_of_distribution():
    results = validate(Classifier(), probes={"train": make_dataset(), "other": make_dataset()})
    assert [any("ood" in key for key in results[name].summary) for name in ("train", "other")] == [False, True]
    torch.testing.assert_close(
        results["train"].target_prob, sample_reference_passes(make_mlp(), X).softmax(2).mean(0)[range(21), Y]
    )


def test_the_temperature_has_the_lowest_nll_and_costs_one_run():
    data, model, calls = make_dataset(300), Classifier(), []
    model.net[2].weight.data *= 4
    labels = (
        sample_reference_passes(model, data.tensors[0])
        .mean(0)
        .div(3)
        .softmax(1)
        .multinomial(1, generator=torch.Generator().manual_seed(0))
    )
    data, logits = (
        TensorDataset(data.tensors[0], labels[:, 0]),
        sample_reference_passes(model, data.tensors[0]).double().numpy(),
    )

    def nll(temperature):
        return -torch.tensor(special.softmax(logits / temperature, -1).mean(0)).gather(1, labels).log().mean().item()

    expected = optimize.minimize_scalar(nll, bounds=(0.1, 20), method="bounded").x
    model.net[0].register_forward_hook(lambda _, args, output: calls.append(len(output)))
    assert fit_temperature(model, data, 6) == pytest.approx(expected, rel=0.01)
    calls.clear()
    fit_temperature(model, data, 6)
    assert sum(calls) <= 2 * 300
    with pytest.raises(MCDropoutError, match="labels"):
        fit_temperature(model, X)


@pytest.mark.parametrize(
    ("label", "message"), [(0, r"bound 0\.02.*no errors"), (1, r"bound 50.*independent of the labels")]
)
def test_a_temperature_at_a_search_bound_raises(label, message):
    data = TensorDataset(torch.tensor([[4.0, 0.0]]).repeat(20, 1), torch.full((20,), label))
    with pytest.raises(MCDropoutError, match=message):
        fit_temperature(nn.Dropout(1e-9), data, 2)

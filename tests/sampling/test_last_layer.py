"""Finding the last layer, reading its input, and adding dropout before it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from zoo import Custom, get_run_info, make_mlp_around

from lightning_mcdu import sample_passes
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.record import Site
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.last_layer import add_dropout_before, find_last_layer, record_embeddings
from lightning_mcdu.sampling.noise.interception import NoiseConfig


def make_adapter(model):
    return ModelAdapter(model, lambda batch: model(**batch) if isinstance(batch, dict) else model(batch), "test", False)


def make_model_with_head(forward, **parts):
    return Custom(forward, body=nn.Linear(6, 8), head=nn.Linear(8, 3), **parts)


def compute_cosines(self, x):
    return F.linear(F.normalize(x), F.normalize(self.centres))


def make_centres():
    return nn.Parameter(torch.randn(3, 8))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Linear(6, 1), ""),
        (nn.Sequential(nn.Linear(6, 4), nn.Unflatten(1, (2, 2)), nn.LayerNorm((2, 2)), nn.Flatten()), "0"),
        (nn.Sequential(nn.Linear(6, 4), weight_norm(nn.Linear(4, 3)), nn.BatchNorm1d(3), nn.Softmax(1)), "1"),
        (
            make_model_with_head(lambda m, x: (m.head(m.body(x)), m.side(x))[0], side=make_mlp_around(nn.Identity())),
            "head",
        ),
        (make_model_with_head(lambda m, x: m.head.forward(input=m.body(x)) / 2), "head"),
        (
            make_model_with_head(
                lambda m, x: m.cosine(m.body(x)), cosine=Custom(compute_cosines, centres=make_centres())
            ),
            "cosine",
        ),
        (make_model_with_head(lambda m, x: compute_cosines(m, m.body(x)), centres=make_centres()), "body"),
        (make_model_with_head(lambda m, x: m.head(m.body(x) + torch.ones(5, 8))), "head"),
        (nn.Softmax(1), None),
    ],
)
def test_last_layer_is_an_ancestor_of_the_prediction(model, expected):
    assert find_last_layer(make_adapter(model), torch.randn(5, 6), 5) == expected
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.head(m.body(x)).mean(1),
        lambda m, x: m.head(m.body(x.transpose(0, 1))).mean(0),
        lambda m, x: m.head(m.body(x.flatten(0, 1))).view(len(x), -1, 3).mean(1),
        lambda m, x: m.head(m.body(torch.cat(x.unbind(1)))).view(-1, len(x), 3).mean(0),
        lambda m, x: sum(m.head(m.body(view)) for view in x.unbind(1)),
    ],
    ids=["sequence", "time first", "flattened", "views joined", "views in turn"],
)
def test_embeddings_are_the_mean_over_positions_and_views(forward):
    model, x = make_model_with_head(forward), torch.randn(8, 4, 6)
    adapter = make_adapter(model)
    with record_embeddings(adapter, "head") as embeddings:
        for chunk in x.split([4, 3, 1]):
            adapter.call(chunk)
    adapter.call(x)
    torch.testing.assert_close(torch.cat(embeddings), model.body(x).mean(1))


def test_graph_records_the_module_calls_that_enclose_a_draw():
    model = nn.Sequential(nn.Linear(6, 8), nn.Sequential(nn.Tanh(), nn.Dropout()), nn.Dropout())
    graph = make_adapter(model).trace(torch.ones(2, 6), NoiseConfig(frozenset(["1.1", "2"])), record_calls=True).graph
    draws_by_call = {call.name: range(call.draws_before, call.draws_after) for call in graph.calls}
    assert [name for name, draws in draws_by_call.items() if 0 in draws] == ["", "1", "1.1"]
    assert not any(2 in draws for draws in draws_by_call.values())


def test_embeddings_of_feature_maps_and_padded_sequences():
    adapter, x = make_adapter(nn.Conv2d(2, 3, 1)), torch.randn(4, 2, 4, 5)
    with record_embeddings(adapter, "") as embeddings:
        adapter.call(x)
    torch.testing.assert_close(embeddings[0], x.mean((2, 3)))

    layer, x = nn.Linear(6, 3), torch.randn(4, 5, 6)
    adapter = ModelAdapter(layer, lambda batch: layer(batch["x"]), "test", False)
    with record_embeddings(adapter, "") as embeddings:
        adapter.call({"x": x, "attention_mask": (torch.arange(5) < 2).expand(4, 5)})
    torch.testing.assert_close(embeddings[0], x[:, :2].mean(1))


def test_rows_that_belong_to_no_sample_raise():
    adapter = make_adapter(make_model_with_head(lambda m, x: m.head(m.body(x))[:3]))
    with record_embeddings(adapter, "head"), pytest.raises(MCDropoutError, match="acquisition"):
        adapter.call(torch.randn(7, 6))


@pytest.mark.parametrize("frozen", ["nothing", "layer", "model"])
def test_added_dropout_is_a_site_of_the_passes_only(frozen):
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3)), torch.randn(5, 6)
    {"nothing": nn.Identity(), "layer": model[1], "model": model}[frozen].eval()
    plain, attributes = model(x), dict(vars(model[1]))
    assert get_run_info(model, (x,)).sites == ()
    with add_dropout_before(model, "1", 0.25):
        assert get_run_info(model, (x,)).sites == (Site("1", "dropout", 0.25),)
        assert model(x).equal(plain)
        passes = sample_passes(model, x, 64)
    spread = (model[0](x).square() @ model[1].weight.square().T / 3).sqrt()
    torch.testing.assert_close(passes.mean(0), plain)
    assert (passes.std(0) / spread).mean().item() == pytest.approx(1, abs=0.1)
    assert vars(model[1]) == attributes
    assert get_run_info(model, (x,)).sites == ()


def test_added_dropout_on_a_linear_probe_and_under_layers():
    probe, model, x = (
        nn.Linear(6, 3),
        make_mlp_around(nn.Sequential(nn.Dropout(0.1), nn.Dropout(0.2))),
        torch.randn(5, 6),
    )
    with add_dropout_before(probe, "", 0.5), add_dropout_before(model, "3", 0.5):
        assert get_run_info(probe, (x,)).sites == (Site("", "dropout", 0.5),)
        assert [site.rate for site in get_run_info(model, (x,), layers="2.1").sites] == [0.2, 0.5]


def test_adding_dropout_again_repeats_no_trial():
    calls = []
    model, x = make_model_with_head(lambda m, x: calls.append(0) or m.head(m.body(x))), torch.randn(5, 6)
    for _ in range(2):
        calls.clear()
        with add_dropout_before(model, "head", 0.5):
            sample_passes(model, x)
    assert len(calls) == 1

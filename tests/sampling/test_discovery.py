"""Every stochastic layer is enabled, and nothing else."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from zoo import Custom, build_case, export_model, get_run_info, make_mlp_around, make_rows, script_model

from lightning_mcdu import estimate_uncertainty, sample_passes
from lightning_mcdu.record import Site


def make_backbone_and_head():
    backbone = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2))
    head = nn.Sequential(nn.AlphaDropout(0.5), nn.Linear(8, 3))
    return Custom(lambda m, x: m.head(m.backbone(x)), backbone=backbone, head=head)


def get_site_modules(info):
    return [site.module for site in info.sites]


def test_sites_are_listed_with_their_rates():
    model = make_backbone_and_head()
    model.unused, model.backbone[0] = nn.Dropout(), nn.Sequential(nn.Dropout(0.0), nn.Linear(6, 8))
    assert get_run_info(model, make_rows()).sites == (
        Site("backbone.1", "dropout", 0.2),
        Site("head.0", "alpha dropout", 0.5),
    )


@pytest.mark.parametrize(
    "model",
    [
        make_mlp_around(nn.Identity()),
        make_mlp_around(nn.Dropout(0.0)),
        make_mlp_around(Custom(lambda m, x: F.dropout(x, 0.5, training=False))),
        make_mlp_around(Custom(lambda m, x: x + 0 * torch.rand(()))),
        make_mlp_around(nn.BatchNorm1d(16)),
    ],
)
def test_no_stochastic_layers(model):
    with pytest.warns(UserWarning, match="no stochastic layers"):
        result = estimate_uncertainty(model, torch.randn(9, 6))
    assert "bald" not in result.summary
    assert len(result.queue) == len(result.picks) == result.bald.max() == 0


def test_a_backbone_kept_in_eval_mode_stays_off():
    model = make_backbone_and_head()
    model.backbone.eval()
    assert get_site_modules(get_run_info(model, make_rows())) == ["head.0"]
    model.head.eval()
    assert get_run_info(model, make_rows()).layers == "all, since none was on in training"
    assert get_site_modules(get_run_info(model.eval(), make_rows())) == ["backbone.1", "head.0"]


@pytest.mark.parametrize("layers", ["head", "head.*", "*.0", nn.AlphaDropout, ["head.0"]])
def test_layers_restricts_the_sites(layers):
    model = make_backbone_and_head()
    model.backbone.append(Custom(lambda m, x: F.dropout(x, 0.5, True)))
    assert get_site_modules(get_run_info(model, make_rows(), layers=layers)) == ["head.0"]


@pytest.mark.parametrize("layers", ["neck", "head.1", nn.Dropout2d, ["head", "neck"]])
def test_a_pattern_that_matches_nothing_is_an_error(layers):
    with pytest.raises(ValueError, match=r"matches no stochastic layer.*'backbone.1', 'head.0'"):
        sample_passes(make_backbone_and_head(), make_rows(), layers=layers)


def apply_softmax_in_eval(self, x):
    out = self.fc(F.dropout(F.dropout(x, 0.3, self.training), 0.9, training=False))
    return out if self.training else out.softmax(1)


def return_auxiliary_output(self, x):
    out = self.fc(F.dropout(x, 0.3, self.training)).softmax(1)
    return (out, x) if self.training else out


def raise_after_dropout(self, x):
    out = self.fc(F.dropout(x, 0.3, self.training)).softmax(1)
    assert not self.training
    return out


def raise_before_dropout(self, x):
    assert not self.training
    return self.fc(self.drop(x)).softmax(1)


def count_steps(self, x):
    self.steps += self.training
    return self.fc(F.dropout(x, 0.3, self.training)).softmax(1)


@pytest.mark.parametrize(
    "forward", [apply_softmax_in_eval, return_auxiliary_output, raise_after_dropout, raise_before_dropout, count_steps]
)
def test_eval_output_is_preserved_and_dropout_is_enabled(forward):
    model = Custom(forward, fc=nn.Linear(6, 3), drop=nn.Dropout(0.3))
    model.register_buffer("steps", torch.zeros(()))
    outputs = sample_passes(model, make_rows())
    torch.testing.assert_close(outputs.sum(-1), torch.ones(outputs.shape[:2]))
    assert outputs.std(0).min() > 0
    assert [site.rate for site in get_run_info(model, make_rows()).sites] == [0.3]


@pytest.mark.parametrize("noise", [lambda x: F.dropout(x, 0.3), lambda x: x * (torch.rand_like(x) > 0.3)])
@pytest.mark.parametrize("output_fn", [lambda x: x.softmax(1), lambda x: x / 2])
def test_site_that_cannot_be_enabled_is_reported(noise, output_fn):
    model = Custom(
        lambda m, x: noise(m.net(x)) if m.training else output_fn(m.net(x)), net=make_mlp_around(nn.Dropout())
    )
    info = get_run_info(model, make_rows())
    assert get_site_modules(info) == ["net.2"]
    assert [site.module for site in info.blocked] == [""]


def test_dropout_that_eval_merges_away_is_reported():
    class Merging(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.dropout, self.is_merged = nn.Dropout(0.2), False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x if self.is_merged else self.dropout(x))

    with pytest.warns(UserWarning, match="could not enable the noise of '2.dropout'"):
        info = get_run_info(make_mlp_around(Merging()).eval(), make_rows())
    assert info.blocked == (Site("2.dropout", "dropout", 0.2),)


def test_noise_is_blocked_if_its_flag_uses_batch_statistics():
    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
            x = x + torch.rand_like(x)
        return x - self.centre

    norm = Custom(forward)
    norm.register_buffer("centre", torch.zeros(16))
    info = get_run_info(make_mlp_around(nn.Sequential(norm, nn.Dropout())), make_rows())
    assert (get_site_modules(info), info.blocked) == (["2.1"], (Site("2.0", "uniform"),))


def test_googlenet_keeps_its_eval_output():
    from torchvision.models import GoogLeNet

    info = get_run_info(GoogLeNet(3, init_weights=False), (torch.randn(2, 3, 32, 32),))
    assert (get_site_modules(info), info.path) == (["dropout"], "vectorised")


def test_experts_that_the_trials_did_not_reach_are_on():
    def forward(self, x):
        out, rare = self.common(x), x[:, 0] > 5
        if rare.any():
            out = out.where(~rare[:, None], self.rare(x))
        return out

    x = torch.randn(8, 6)
    x[6, 0] = 9
    result = estimate_uncertainty(
        Custom(forward, common=make_mlp_around(nn.Dropout()), rare=make_mlp_around(nn.Dropout())), x, batch_size=4
    )
    assert get_site_modules(result.info) == ["common.2", "rare.2"]
    assert result.bald[6] > 0


def test_a_model_whose_only_dropout_is_in_a_rare_branch():
    def forward(self, x):
        rare = x[:, 0] > 5
        return self.fc(x.index_put((rare,), F.dropout(x[rare], 0.5, self.training)) if rare.any() else x)

    x = torch.randn(12, 6)
    x[9, 0] = 9
    result = estimate_uncertainty(Custom(forward, fc=nn.Linear(6, 3)), x, batch_size=4)
    assert (result.bald > 1e-6).nonzero().tolist() == [[9]]
    assert result.queue[0] == 9


def test_a_fixed_random_projection_stays_fixed():
    def forward(self, x):
        return self.drop(x @ torch.randn(6, 3, generator=torch.Generator().manual_seed(0)))

    model, (x,) = Custom(forward, drop=nn.Dropout()).eval(), make_rows()
    outputs = sample_passes(model, x)
    torch.testing.assert_close(outputs, 2 * model(x) * (outputs != 0))


def test_scripted_sites_are_named_and_can_be_chosen():
    model, inputs = script_model(nn.Sequential(*make_backbone_and_head().children()), make_rows())
    assert get_run_info(model, inputs).sites == (
        Site("0.1", "scripted Dropout", 0.2),
        Site("1.0", "scripted AlphaDropout", 0.5),
    )
    assert get_site_modules(get_run_info(model, inputs, layers=nn.Dropout)) == ["0.1"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 8, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.parametrize("layer", [lambda: nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True), Recurrent])
def test_scripted_attention_and_recurrence(layer):
    inner, inputs = script_model(layer(), (torch.randn(4, 3, 8),))
    model = Custom(lambda m, x: m.inner(x)[:, -1], inner=inner)
    actual = sample_passes(model.eval(), inputs, 300)
    with torch.no_grad():
        expected = torch.stack([model.train()(*inputs) for _ in range(300)])
    assert actual.std(0).mean() / expected.std(0).mean() == pytest.approx(1, abs=0.07)


def test_backbone_exported_in_eval_mode_is_scored_by_the_dropout_after_it():
    backbone, head, (x,) = make_mlp_around(nn.Dropout()).eval(), nn.Dropout(0.3), make_rows()
    model = nn.Sequential(export_model(backbone, (x,)), head)
    assert get_run_info(model, (x,)).sites == (Site("1", "dropout", 0.3),)
    expected = sample_passes(nn.Sequential(backbone, head), x, layers="1")
    torch.testing.assert_close(sample_passes(model, x), expected)


@pytest.mark.parametrize(
    "layer", [lambda: nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True), lambda: nn.Dropout(0.3)]
)
def test_a_graph_that_was_exported_in_train_mode_has_its_noise(layer):
    model, inputs = nn.Sequential(nn.Linear(8, 8), layer(), nn.Flatten()), (torch.randn(4, 3, 8),)
    actual = sample_passes(export_model(model, inputs), inputs, 300)
    with torch.no_grad():
        expected = torch.stack([model(*inputs) for _ in range(300)])
    assert actual.std(0).mean() / expected.std(0).mean() == pytest.approx(1, abs=0.07)


def test_a_compiled_model_gives_the_same_passes_without_recompiling():
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return graph.forward

    model, inputs = build_case("encoder")
    compiled = torch.compile(model, backend=backend)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled(*inputs)
        before = len(compilations)
        assert sample_passes(compiled, inputs).equal(sample_passes(model, inputs))
        compiled(*inputs)
    assert len(compilations) == before > 0


def test_lazy_layers_raise():
    with pytest.raises(ValueError, match="lazy"):
        sample_passes(nn.Sequential(nn.Dropout(), nn.LazyLinear(3)), make_rows())


HEADS = {
    "logits": [
        lambda z: z,
        lambda z: z / 2,
        lambda z: z * z.sigmoid(),
        lambda z: z.softmax(1) @ torch.eye(3),
        lambda z: z[:, :1] * 1e-3 + 0.5,
    ],
    "probs": [
        lambda z: z.softmax(1),
        lambda z: z.softmax(1).double().clone().view(-1, 3),
        lambda z: z[:, 0].sigmoid(),
        lambda z: z.softmax(1)[:, 1],
        lambda z: z.log_softmax(1).exp(),
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
        lambda z: torch.stack([z.softmax(1), (2 * z).softmax(1)]).mean(0),
    ],
    "log_probs": [
        lambda z: z.log_softmax(1),
        lambda z: (z.softmax(1) + 1e-9).log(),
        lambda z: z - z.logsumexp(1, keepdim=True),
        lambda z: F.logsigmoid(z[:, 0]),
    ],
}


@pytest.mark.parametrize(("head", "output_fn"), [(head, each) for head, every in HEADS.items() for each in every])
def test_head_is_inferred_from_the_last_operation(head, output_fn):
    torch.manual_seed(0)
    model = Custom(lambda m, x: output_fn(m.net(x)), net=make_mlp_around(nn.Dropout()))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert get_run_info(model, make_rows()).head == head

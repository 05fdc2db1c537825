"""Loaders whose batches have time on the first axis and the samples on the second."""

import pytest
import torch
from tiny_runs import Classifier, Stream, call_seeded, estimate, fit, make_callback, make_mlp, make_trainer, validate
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutError

X, Y = call_seeded(lambda: (3 * torch.randn(12, 4, 4), torch.randint(3, (12, 4))))
DATA = TensorDataset(X, Y)


def time_first(samples):
    return [pad_sequence(part, padding_value=-100) for part in zip(*samples, strict=True)]


def tagger(step, kind=Classifier):
    """Its dropout is so rare that the passes give the plain prediction."""
    model = kind(make_mlp(), lambda m, b: step(m, *b))
    model.net[1].p = 1e-9
    return model


def entropy(inputs):
    return torch.distributions.Categorical(logits=make_mlp().eval()(inputs)).entropy().detach()


def assert_entropies(result, expected):
    assert result.index.tolist() == list(range(len(expected)))
    torch.testing.assert_close(result.predictive_entropy, expected, atol=1e-4, rtol=0)


def flattened(m, x, y):
    return F.cross_entropy(m(x).reshape(-1, 3), y.reshape(-1))


def sorted_in_the_step(m, x, y):
    order = x[0, :, 0].argsort()
    return flattened(m, x[:, order], y[:, order])


ALL = slice(None)
# A step, and the time steps whose predictions it evaluates.
STEPS = {
    "flattened": (flattened, ALL),
    "flattened first": (lambda m, x, y: F.cross_entropy(m(x.flatten(0, 1)), y.flatten()), ALL),
    "classes second": (lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y), ALL),
    "samples first for the loss": (lambda m, x, y: F.cross_entropy(m(x).permute(1, 2, 0), y.t()), ALL),
    "samples first for the model": (lambda m, x, y: flattened(m, x.transpose(0, 1), y.t()), ALL),
    "masked": (lambda m, x, y: F.cross_entropy(m(x)[y >= 0], y[y >= 0]), ALL),
    "sorted": (sorted_in_the_step, ALL),
    "shifted": (lambda m, x, y: flattened(m, x[:-1], y[1:]), slice(-1)),
    "the last time step": (lambda m, x, y: F.cross_entropy(m(x)[-1], y[-1]), slice(-1, None)),
}


@pytest.mark.parametrize("batch_size", [1, 3, 4, 5, 11])
@pytest.mark.parametrize("case", STEPS)
def test_each_sample_gets_its_own_scores(case, batch_size):
    step, evaluated = STEPS[case]
    results = validate(tagger(step), DataLoader(DATA, batch_size, collate_fn=time_first), pool=DATA)
    labels = Y[:, 1:] if case == "shifted" else Y[:, evaluated]
    nll = F.cross_entropy(make_mlp().eval()(X[:, evaluated]).mT, labels).item()
    assert results["val"].summary["nll"] == pytest.approx(nll, rel=1e-4)
    for result in results.values():
        assert_entropies(result, entropy(X)[:, evaluated].mean(1))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("sorts", [False, True])
def test_padded_sequences(sorts, shuffle):
    def collate(samples):
        return time_first(sorted(samples, key=lambda sample: -len(sample[0])) if sorts else samples)

    samples = [(X[at, :length], Y[at, :length]) for at, length in enumerate([3, 2, 4, 1, 2, 3, 4, 2, 1, 3, 2, 4])]
    result = validate(tagger(flattened), DataLoader(samples, 3, shuffle, collate_fn=collate))["val"]
    assert_entropies(result, torch.stack([entropy(x).mean() for x, _ in samples]))


@pytest.mark.parametrize("batch_size", [4, 5])
def test_a_transfer_hook_that_puts_time_first(batch_size):
    class Transposing(Classifier):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [part.transpose(0, 1) for part in batch]

    for result in validate(tagger(flattened, Transposing), DataLoader(DATA, batch_size), pool=DATA).values():
        assert_entropies(result, entropy(X).mean(1))


@pytest.mark.parametrize("batch_size", [4, 5])
def test_predict_and_a_run_without_validation(batch_size):
    class Tagger(Classifier):
        def training_step(self, batch):
            return flattened(self, *batch)

        def predict_step(self, batch):
            return self(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    data = DataLoader(DATA, batch_size, collate_fn=time_first)
    model, callback = tagger(flattened, Tagger), make_callback(pool=data, task="tokens")
    fit(model, callback, train=data, val=())
    make_trainer(callback).predict(model, data)
    for name in ("pool", "predict"):
        assert_entropies(callback.results[name], entropy(X).mean(1))


@pytest.mark.parametrize(
    "loss", [F.mse_loss, lambda z, y: F.gaussian_nll_loss(z, y, z.exp()), lambda z, y: (z - y).abs().mean()]
)
def test_a_forecast(loss):
    target = X[..., :3]
    found = validate(
        tagger(lambda m, x, y: loss(m(x), y)), DataLoader(TensorDataset(X, target), 4, collate_fn=time_first)
    )
    expected = validate(tagger(lambda m, x, y: loss(m(x), y)), DataLoader(TensorDataset(X, target), 5))
    torch.testing.assert_close(found["val"].error, expected["val"].error)
    assert found["val"].summary["rmse"] == pytest.approx(
        F.mse_loss(make_mlp().eval()(X), target).sqrt().item(), rel=1e-4
    )


def test_a_stream_is_scored_unless_nothing_tells_its_axes_apart():
    result = validate(tagger(flattened), DataLoader(Stream(DATA), 5, collate_fn=time_first))["val"]
    assert_entropies(result, entropy(X).mean(1))
    with pytest.raises(MCDropoutError, match="another batch size"):
        validate(tagger(flattened), DataLoader(Stream(DATA), 4, collate_fn=time_first))


def test_a_pool_that_has_its_samples_first_is_refused():
    with pytest.raises(MCDropoutError, match="same `collate_fn`"):
        validate(tagger(flattened), DataLoader(DATA, 4, collate_fn=time_first), pool=X, batch_size=4)


def test_samples_that_are_sorted_and_then_masked_get_their_own_scores():
    def step(m, x, y):
        order = x[0, :, 0].argsort()
        x, y = x[:, order], y[:, order]
        return F.cross_entropy(m(x)[y > 0], y[y > 0])

    expected = (entropy(X) * (Y > 0)).sum(1) / (Y > 0).sum(1)
    assert_entropies(validate(tagger(step), DataLoader(DATA, 5, collate_fn=time_first))["val"], expected)
    transposing = tagger(lambda m, x, y: step(m, x.transpose(0, 1), y.t()))
    assert_entropies(validate(transposing, DataLoader(DATA, 4))["val"], expected)


def test_without_a_step_the_output_must_have_its_samples_first():
    data, model = DataLoader(DATA, 4, collate_fn=time_first), tagger(flattened)
    with pytest.raises(MCDropoutError, match="one row for each"):
        estimate(model, data, task="tokens")
    turned = {"forward_fn": lambda m, b: m(b[0]).transpose(0, 1), "target_fn": lambda b: b[1].t()}
    assert_entropies(estimate(model, data, task="tokens", **turned), entropy(X).mean(1))
    assert_entropies(validate(model, data, task="tokens", **turned)["val"], entropy(X).mean(1))


def by_length(samples):
    return time_first(sorted(samples, key=lambda sample: -len(sample[0])))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 4), make_mlp()

    def forward(self, x):
        return self.head(3 * self.rnn(x)[0])


@pytest.mark.parametrize(
    ("lengths", "collate"),
    [
        ([4] * 12, time_first),
        ([1, 1, 1, 4, 1, 1, 2, 3, 1, 1, 1, 2], by_length),
        ([4, 1, 1, 1, 1, 1, 3, 1, 1], by_length),
    ],
)
def test_a_recurrent_tagger_with_real_dropout(lengths, collate):
    samples = [(X[at, :length], Y[at, :length]) for at, length in enumerate(lengths)]
    model = Classifier(call_seeded(Recurrent), lambda m, b: flattened(m, *b))
    result = validate(model, DataLoader(samples, 4, collate_fn=collate), num_passes=400)["val"]
    with torch.no_grad():
        probs = call_seeded(lambda: [model.train()(x[:, None].expand(-1, 4000, -1)).softmax(-1) for x, _ in samples])
    expected = torch.stack([torch.distributions.Categorical(each.mean(1)).entropy().mean() for each in probs])
    torch.testing.assert_close(result.predictive_entropy, expected, atol=0.03, rtol=0)
    assert result.bald.min() > 0


@pytest.mark.parametrize("batch_size", [2, 3, 4])
@pytest.mark.parametrize("max_samples", [None, 7])
def test_one_label_a_sequence(batch_size, max_samples):
    def collate(samples):
        x, *y = zip(*samples, strict=True)
        return pad_sequence(x), *map(torch.stack, y)

    model = tagger(lambda m, x, y: F.cross_entropy(m(x.mean(0)), y))
    data = DataLoader(TensorDataset(X, Y[:, 0]), batch_size, collate_fn=collate)
    for result in validate(model, data, pool=TensorDataset(X), max_samples=max_samples).values():
        assert len(result) == (max_samples or 12)
        torch.testing.assert_close(result.predictive_entropy, entropy(X.mean(1))[result.index])


@pytest.mark.parametrize("batch_size", [3, 4, 5])
@pytest.mark.parametrize("case", ["flattened", "masked", "sorted"])
def test_a_pool_without_labels(case, batch_size):
    data = DataLoader(DATA, batch_size, collate_fn=time_first)
    result = validate(tagger(STEPS[case][0]), data, pool=TensorDataset(X[:, :3]))["pool"]
    assert_entropies(result, entropy(X[:, :3]).mean(1))


@pytest.mark.parametrize("batch_size", [4, 5])
def test_an_attention_mask_marks_the_padding_of_a_pool(batch_size):
    def collate(samples):
        return {key: torch.stack([sample[key] for sample in samples], 1) for key in samples[0]}

    mask = torch.arange(4) <= torch.arange(12)[:, None] % 3
    rows = [{"x": x, "y": y, "attention_mask": own} for x, y, own in zip(X, Y, mask, strict=True)]
    model = tagger(flattened)
    model.step = lambda m, b: flattened(m, b["x"], b["y"])
    result = validate(model, DataLoader(rows, batch_size, collate_fn=collate), pool=rows)["pool"]
    assert_entropies(result, (entropy(X) * mask).sum(1) / mask.sum(1))


class RecurrentTagger(nn.Module):
    def __init__(self, batch_first, flattens):
        super().__init__()
        self.recurrence = nn.GRU(4, 4, batch_first=batch_first)
        self.head = make_mlp()
        self.head[1].p = 1e-9
        self.flattens = flattens

    def forward(self, x):
        logits = self.head(self.recurrence(x)[0])
        return logits.flatten(0, 1) if self.flattens else logits


@pytest.mark.parametrize("batch_size", [4, 5])
@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("make_dataset", [list, Stream])
def test_ready_made_batches_have_their_samples_on_the_axis_whose_order_does_not_matter(
    make_dataset, batch_first, flattens, batch_size
):
    batches = list(DataLoader(DATA, batch_size, collate_fn=None if batch_first else time_first))
    net = call_seeded(lambda: RecurrentTagger(batch_first, flattens))
    loader = DataLoader(make_dataset(batches), batch_size=None)
    results = validate(Classifier(net, lambda m, b: flattened(m, *b)), loader, probes={"probe": loader})
    logits = call_seeded(lambda: RecurrentTagger(True, False)).eval()(X).detach()
    for result in results.values():
        assert_entropies(result, torch.distributions.Categorical(logits=logits).entropy().mean(1))
        assert result.summary["nll"] == pytest.approx(F.cross_entropy(logits.mT, Y).item(), rel=1e-4)


def test_statistics_of_a_ready_made_batch_do_not_make_its_first_axis_time():
    loader = DataLoader(list(DataLoader(DATA, 6)), batch_size=None)
    assert len(validate(tagger(lambda m, x, y: flattened(m, x - x.mean(0), y)), loader)["val"]) == len(DATA)

"""`novelty` and `error_prob` through the callback and `estimate_uncertainty`."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from sklearn.metrics import roc_auc_score
from tiny_runs import (
    Classifier,
    Stream,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
    validate,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset
from torchmetrics.functional.classification import binary_auroc

from lightning_mcdu import MCDropoutError, load_result
from lightning_mcdu.functional import reference as reference_functions
from lightning_mcdu.functional.distances import project_embeddings
from lightning_mcdu.functional.reference import Predictions, apply_reference, fit_reference, select_fit_rows
from lightning_mcdu.scoring import feature_store
from lightning_mcdu.scoring import reference as reference_consumer
from lightning_mcdu.scoring.reference_holder import compute_model_key

VAL = make_dataset(120, 1)
NEW = make_dataset(40, 2)
FAR = 5 * NEW.tensors[0] + 30
NAMES = ("novelty", "error_prob")


def make_model(rate=0.3):
    layers = call_seeded(lambda: [nn.Linear(4, 16), nn.Linear(16, 8), nn.Linear(8, 3)])
    dropout = nn.Dropout(rate) if rate else nn.Identity()
    return Classifier(nn.Sequential(layers[0], nn.ReLU(), layers[1], dropout, layers[2]))


def get_scores(result):
    return {name: result.columns[name] for name in NAMES}


def assert_scores_close(result, expected):
    expected = expected if isinstance(expected, dict) else get_scores(expected)
    torch.testing.assert_close(get_scores(result), expected, atol=2e-3, rtol=1e-3)


@torch.no_grad()
def compute_inputs(model, inputs, result):
    """Return the arguments of the functional interface, from plain calls of the layers."""
    net = model.net.eval()
    confidences = torch.stack([result.confidence, net(inputs).softmax(1).amax(1)], 1)
    return project_embeddings([inputs, net[:2](inputs), net[:3](inputs)]), Predictions(result.pred, confidences)


@pytest.mark.filterwarnings("ignore:.*stochastic")
@pytest.mark.parametrize(("rate", "max_fit_count"), [(0.3, 4096), (0.3, 80), (0, 4096)])
def test_all_sets_get_the_scores_of_the_functional_interface(rate, max_fit_count, monkeypatch):
    monkeypatch.setattr(reference_functions, "MAX_FIT_COUNT", max_fit_count)
    monkeypatch.setattr(feature_store, "_MAX_MEMORY_BYTES", 1000)
    monkeypatch.setattr(feature_store, "_MAX_PENDING_VALUES", 1000)
    monkeypatch.setattr(feature_store, "_CHUNK_SIZE", 32)
    model = make_model(rate)
    callback = make_callback(pool=NEW, probes={"far": FAR})
    trainer = make_trainer(callback)
    trainer.validate(model, make_loader(VAL, 16), verbose=False)
    logged = dict(trainer.callback_metrics)
    trainer.test(model, make_loader(NEW), verbose=False)
    trainer.predict(model, make_loader(NEW.tensors[0]))
    results = callback.results

    rows = select_fit_rows(torch.arange(len(VAL)))
    features, predictions = compute_inputs(model, VAL.tensors[0], results["val"])
    fit_predictions = Predictions(*(values[rows] for values in predictions))
    reference, cross_fitted = fit_reference(features[rows], fit_predictions, VAL.tensors[1][rows])
    expected = apply_reference(reference, features, predictions)
    assert_scores_close(results["val"], {name: expected[name].index_put((rows,), cross_fitted[name]) for name in NAMES})
    for name in ("pool", "far", "test", "predict"):
        inputs = FAR if name == "far" else NEW.tensors[0]
        assert_scores_close(results[name], apply_reference(reference, *compute_inputs(model, inputs, results[name])))
        assert results[name].info.absent_scores == ()

    val, far = results["val"], results["far"]
    novelty_auroc = roc_auc_score([0] * len(val) + [1] * len(far), torch.cat([val.novelty, far.novelty]))
    assert float(logged["mcdu/far/novelty_auroc"]) == pytest.approx(novelty_auroc)
    assert novelty_auroc > 0.99
    assert float(logged["mcdu/val/error_prob_auroc"]) == pytest.approx(roc_auc_score(val.error, val.error_prob))
    risks = val.error[val.error_prob.argsort()].cumsum(0) / torch.arange(1, len(val) + 1)
    assert val.summary["error_prob_aurc"] == pytest.approx(float(torch.trapezoid(risks)) / (len(val) - 1), abs=1e-6)
    assert binary_auroc(val.error_prob, val.error.long()) > binary_auroc(1 - val.confidence, val.error.long())


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return validate(make_model(), make_loader(VAL, 16), probes={"new": NEW}, export_dir=tmp_path_factory.mktemp("runs"))


def test_scores_do_not_depend_on_batches_or_on_the_interface(baseline):
    for loader in (make_loader(VAL, 7, shuffle=True), make_loader(VAL, 1), make_loader(Stream(VAL), 50)):
        assert_scores_close(validate(make_model(), loader)["val"], baseline["val"])
    results = validate(make_model(), make_loader(VAL), forward_fn=lambda model, batch: model(batch[0]))
    assert_scores_close(results["val"], baseline["val"])
    assert_scores_close(estimate(make_model(), VAL, validation=VAL), baseline["val"])
    assert_scores_close(estimate(make_model(), NEW, validation=VAL), baseline["new"])
    assert_scores_close(estimate(make_model(), NEW, validation=VAL, acquisition="coverage"), baseline["new"])


def test_dropout_that_is_always_on_is_off_for_the_embeddings(baseline):
    class AlwaysOn(nn.Module):
        def forward(self, inputs):
            return F.dropout(inputs, 0.3, training=True)

    model = make_model()
    model.net[3] = AlwaysOn()
    novelty = validate(model, make_loader(VAL, 16))["val"].novelty
    torch.testing.assert_close(novelty, baseline["val"].novelty, atol=2e-3, rtol=0)


def test_an_adaptive_pool_gets_one_score_for_each_sample():
    pool = make_dataset(300, 3)
    result = estimate(make_model(), pool, 30, validation=VAL, acquisition="bald", adaptive=True, num_picks=2, top_k=2)
    assert result.info.adaptive
    torch.testing.assert_close(result.novelty, estimate(make_model(), pool, 30, validation=VAL).novelty)


def test_a_validation_score_does_not_use_the_own_label(baseline):
    inputs, labels = VAL.tensors
    data = TensorDataset(inputs, labels.index_put((torch.tensor(17),), (labels[17] + 1) % 3))
    result = validate(make_model(), make_loader(data, 16))["val"]
    for name in NAMES:
        differences = (result.columns[name] - baseline["val"].columns[name]).abs()
        assert differences[17] < 1e-6 < 1e-3 < differences.max()


def test_later_validations_run_the_prefix_only_in_the_step():
    model = make_model()
    sample_counts = []

    class Counting(nn.Linear):
        def forward(self, inputs):
            sample_counts.append(len(inputs))
            return super().forward(inputs)

    def count_samples(is_enabled, monkeypatch):
        if not is_enabled:
            monkeypatch.setattr(reference_consumer.ReferenceConsumer, "start_embedding", lambda self: None)
        counting_model = copy.deepcopy(model)
        counting_model.net[0].__class__ = Counting
        counting_model.on_validation_start = sample_counts.clear
        callback = make_callback()
        fit(counting_model, callback, val=make_loader(VAL, 16), max_epochs=3)
        assert ("novelty" in callback.results["val"].columns) == is_enabled
        return sum(sample_counts)

    with pytest.MonkeyPatch.context() as monkeypatch:
        assert len(VAL) <= count_samples(True, monkeypatch) == count_samples(False, monkeypatch)


def test_calls_that_do_not_give_the_prediction_are_not_embedded(baseline):
    def step(module, batch):
        module(10 * batch[0].flip(0))
        return F.cross_entropy(module(batch[0]), batch[1])

    assert_scores_close(validate(Classifier(make_model().net, step), make_loader(VAL, 16))["val"], baseline["val"])


@pytest.mark.parametrize("averages_weights", [False, True])
def test_a_checkpoint_has_the_reference_for_its_weights(averages_weights):
    callback = make_callback(probes={"new": NEW})
    checkpoint = ModelCheckpoint("checkpoints")
    callbacks = [callback, checkpoint, *[EMAWeightAveraging(decay=0.9)] * averages_weights]
    labels = VAL.tensors[1].index_fill(0, torch.arange(30), 0)
    fit(make_model(), *callbacks, val=make_loader(TensorDataset(VAL.tensors[0], labels)), enable_checkpointing=True)
    state = torch.load(checkpoint.best_model_path, weights_only=True)
    assert state["callbacks"][callback.state_key]["format_version"] == 2

    def predict(path, **settings):
        new_callback = make_callback(**settings)
        make_trainer(new_callback).predict(make_model(), make_loader(NEW.tensors[0]), ckpt_path=path)
        return new_callback.results["predict"]

    assert_scores_close(predict(checkpoint.best_model_path), callback.results["new"])
    state["state_dict"]["net.2.weight"][3, 5] += 1e-3
    torch.save(state, "edited.ckpt")
    for result in (predict("edited.ckpt"), predict(checkpoint.best_model_path, temperature=2.0), predict(None)):
        assert not set(NAMES) & set(result.columns)
        assert result.info.absent_scores == tuple(
            f"`{name}` is absent because no validation set has been scored with these weights and this `temperature`."
            for name in NAMES
        )


def test_the_model_key_changes_with_weights_and_running_statistics_only():
    model = make_mlp(3, nn.BatchNorm1d(3))
    model.register_buffer("step_count", torch.tensor(0))
    settings = make_callback().settings
    keys = [compute_model_key(model, settings)]
    model.requires_grad_(False).step_count.add_(1)
    assert compute_model_key(copy.deepcopy(model), settings) == keys[0]
    for tensor in (model[3].running_mean, model[0].weight[5]):
        tensor[1] += 0.5
        keys.append(compute_model_key(model, settings))
    model[2].weight.copy_(model[2].weight.flip(0))
    keys.append(compute_model_key(model, settings))
    assert len(set(keys)) == 4


def test_absent_scores_are_explained(baseline, tmp_path):
    results = validate(make_model(), make_loader(Subset(VAL, range(49))), pool=NEW)
    for result in results.values():
        assert result.info.absent_scores == tuple(
            f"`{name}` is absent because the validation set has 49 samples, and 50 are needed." for name in NAMES
        )
    assert load_result(results["val"].save(tmp_path / "absent")) == results["val"]
    labels = baseline["val"].pred.clone()
    labels[:9] = (labels[:9] + 1) % 3
    labels[-11:] = -100
    result = estimate(make_model(), NEW, validation=TensorDataset(VAL.tensors[0], labels))
    assert result.info.absent_scores == (
        "`error_prob` is absent because the 120 validation samples that it is fitted on have 9 wrong and 100 correct "
        "predictions, and 10 of each are needed.",
    )
    assert result.novelty.shape == (len(NEW),)
    result = estimate(make_model(), NEW, validation=VAL.tensors[0])
    assert result.info.absent_scores == ("`error_prob` is absent because the validation set has no labels.",)
    with pytest.raises(MCDropoutError, match="In `validation`: "):
        estimate(make_model(), NEW, validation=TensorDataset(VAL.tensors[0], labels + 7))


@pytest.mark.parametrize(
    "target",
    [
        "scoring.reference.compute_model_key",
        "sampling.layer_embeddings.find_layers",
        "sampling.layer_embeddings._copy_features",
        "scoring.feature_store.project_embeddings",
        "scoring.reference.fit_reference",
    ],
)
def test_a_fault_leaves_the_other_scores(target, baseline, monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    monkeypatch.setattr(f"lightning_mcdu.{target}", fail)
    for name, result in validate(make_model(), make_loader(VAL, 16), probes={"new": NEW}).items():
        expected = {key: column for key, column in baseline[name].columns.items() if key not in NAMES}
        torch.testing.assert_close(dict(result.columns), expected)
        cause = "No layer's input" if target.endswith("_copy_features") else "OSError: no space left"
        assert [cause in sentence for sentence in result.info.absent_scores] == [True, True]


def test_samples_with_non_finite_outputs_are_left_out():
    inputs = VAL.tensors[0].index_fill(0, torch.tensor([0, 118]), torch.nan)
    result = validate(make_model(), make_loader(TensorDataset(inputs, VAL.tensors[1])))["val"]
    assert torch.stack(list(get_scores(result).values())).isfinite().sum() == 2 * 118


@pytest.mark.parametrize(
    ("output_count", "make_target", "loss", "expected_names"),
    [
        (1, lambda x: (x[:, :1] > 0).float(), F.binary_cross_entropy_with_logits, NAMES),
        (3, lambda x: (x[:, :3] > 0).float(), F.binary_cross_entropy_with_logits, ("novelty",)),
        (1, lambda x: x[:, :1], F.mse_loss, ("novelty",)),
    ],
    ids=["binary", "multilabel", "regression"],
)
def test_other_tasks_get_novelty(output_count, make_target, loss, expected_names):
    model = Classifier(make_mlp(output_count), lambda module, batch: loss(module(batch[0]), batch[1]))
    data = TensorDataset(VAL.tensors[0], make_target(VAL.tensors[0]))
    far = validate(model, make_loader(data, 32), probes={"far": FAR})["far"]
    assert tuple(name for name in NAMES if name in far.columns) == expected_names
    assert far.summary["novelty_auroc"] > 0.99
    assert far.info.absent_scores == ()


def test_a_regression_gets_an_expected_error():
    """The noise is ten times as large where the first input is positive, which the model's variance cannot know."""
    model = Classifier(make_mlp(1), lambda module, batch: F.mse_loss(module(batch[0]), batch[1]))
    inputs = make_dataset(1400, 3).tensors[0]
    is_noisy = inputs[:, 0] > 0
    with torch.no_grad():
        target = model.eval()(inputs) + call_seeded(lambda: torch.randn(1400, 1)) * (0.1 + 0.9 * is_noisy[:, None])
    target[::9] = torch.nan
    val, new = TensorDataset(inputs[:1000], target[:1000]), TensorDataset(inputs[1000:], target[1000:])
    results = validate(model.train(), make_loader(val, 250), probes={"new": new})
    for result, mask in ((results["val"], is_noisy[:1000]), (results["new"], is_noisy[1000:])):
        assert roc_auc_score(mask, result.expected_error) > 0.9
        assert float(result.expected_error.mean()) == pytest.approx(float(result.error.nanmean()), rel=0.15)
    result = estimate(model, new, validation=Subset(val, range(54)), task="regression")
    assert result.info.absent_scores == (
        "`expected_error` is absent because 48 validation samples have labels, and 50 are needed.",
    )


def test_segmentation_gets_novelty():
    net = call_seeded(lambda: nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(4, 3, 1)))
    images = call_seeded(lambda: torch.rand(60, 2, 4, 4))
    data = TensorDataset(images, images.argmax(1))
    results = validate(Classifier(net), make_loader(data, 16), probes={"dark": images[:20] * 0.2})
    assert results["dark"].summary["novelty_auroc"] > 0.99


def test_each_output_has_its_own_reference(baseline):
    def predict_outputs(model, batch):
        logits = model(batch[0])
        return {"kind": logits, "size": logits[:, :1]}

    settings = {"task": {"kind": "multiclass", "size": "regression"}, "target_fn": lambda batch: {"kind": batch[1]}}
    outputs = estimate(make_model(), NEW, validation=VAL, forward_fn=predict_outputs, **settings).outputs
    assert_scores_close(outputs["kind"], baseline["new"])
    assert "error_prob" not in outputs["size"].columns
    assert 0.5 < outputs["size"].novelty.std() < 2


def test_a_fused_encoder_needs_no_further_call_for_its_embeddings():
    class CountingEncoder(nn.TransformerEncoder):
        def forward(self, x):
            row_counts.append(len(x))
            return super().forward(x.view(-1, 2, 8)).flatten(1)

    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    net = nn.Sequential(CountingEncoder(layer, 3), nn.Linear(16, 8), nn.Dropout(), nn.Linear(8, 3))
    row_counts, callback = [], make_callback()
    samples = [(x, index % 3) for index, x in enumerate(call_seeded(lambda: torch.randn(200, 16)))]
    make_trainer(callback).validate(Classifier(net), torch.utils.data.DataLoader(samples, 20), verbose=False)
    assert callback.results["val"].novelty.isfinite().all()
    assert sum(row_counts) < 2 * len(samples)  # the step, and the trials


class SequenceModel(nn.Module):
    """Has a layer that is applied to a constant, and time-first layers that a fused kernel may skip."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.1)
        self.offset = nn.Linear(3, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask=None):
        hidden = self.encoder(self.embedding(input_ids.T), src_key_padding_mask=input_ids == 0)
        return self.head(hidden[0] + self.offset(torch.ones(3)))


@pytest.mark.parametrize("has_mask", [False, True])
def test_padding_does_not_change_novelty(has_mask):
    model = call_seeded(SequenceModel)
    tokens = call_seeded(lambda: torch.randint(1, 9, (60, 4)))

    def compute_novelty(padding_length, batch_size):
        batches = [{"input_ids": part} for part in F.pad(tokens, (0, padding_length)).split(batch_size)]
        if has_mask:
            batches = [batch | {"attention_mask": batch["input_ids"] != 0} for batch in batches]
        return estimate(model, batches, validation=batches).novelty

    torch.testing.assert_close(compute_novelty(0, 4), compute_novelty(3, 20), atol=1e-3, rtol=0)

"""A Hugging Face model and its ``BatchEncoding``, with no adapter code."""

import pytest
import torch
import transformers
from tiny_runs import Classifier, assert_results_close, call_seeded, estimate, fit, make_callback, make_loader, validate
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset


class Wrapper(Classifier):
    def forward(self, **inputs):
        assert self.trainer.validating
        return self.net(**inputs)


def _pad_samples(samples):
    fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return transformers.BatchEncoding(
        {
            key: pad_sequence([each[key] for each in samples], True, fills[key])
            if samples[0][key].ndim
            else torch.stack([each[key] for each in samples])
            for key in samples[0]
        }
    )


@pytest.mark.parametrize("task", [None, "tokens"])
def test_padding_changes_no_score(task):
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, num_labels=3
    )
    config.initializer_range = 0.5
    model_type = transformers.BertForTokenClassification if task else transformers.BertForSequenceClassification
    model = Wrapper(call_seeded(lambda: model_type(config)), lambda module, batch: module(**batch).loss)
    texts = call_seeded(lambda: [torch.randint(1, 20, (length,)) for length in (3, 7, 4, 9, 5, 6)])
    data = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids % 3 if task else ids[0] % 3} for ids in texts
    ]
    unlabelled = [{key: each[key] for key in each if key != "labels"} for each in data]
    padded = validate(model, make_loader(data, 6, collate_fn=_pad_samples), task=task, pool=unlabelled)
    assert_results_close(
        padded["val"], validate(model, make_loader(data, 2, collate_fn=_pad_samples), task=task)["val"], 1e-4
    )
    torch.testing.assert_close(padded["pool"].bald, padded["val"].bald)
    assert padded["val"].summary["num_correct"] + padded["val"].summary["num_incorrect"] == (34 if task else 6)
    assert padded["val"].info.watched == "the input of `cross_entropy` in `validation_step`"


class HiddenStatesNet(nn.Module):
    """Transformers collects hidden states with forward hooks, which it registers in the first call that needs them."""

    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=20, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8
        )
        self.encoder, self.head = transformers.BertModel(config, add_pooling_layer=False), nn.Linear(16, 3)

    def forward(self, tokens):
        _, middle, last = self.encoder(tokens, output_hidden_states=True).hidden_states
        return self.head(torch.cat([middle[:, 0], last[:, 0]], 1))


TOKENS = call_seeded(lambda: torch.randint(20, (21, 5)))
TOKEN_DATASET = TensorDataset(TOKENS, TOKENS[:, 0] % 3)


def test_the_passes_leave_no_hooks_that_would_repeat_the_hidden_states():
    net = HiddenStatesNet()
    assert estimate(net, TOKEN_DATASET).bald.min() > 0
    assert len(net.encoder(TOKENS, output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize("sanity_step_count", [0, 2])
@pytest.mark.parametrize("forward_fn", [None, lambda module, batch: module(batch[0])], ids=["step", "forward_fn"])
def test_a_prediction_may_read_the_hidden_states(forward_fn, sanity_step_count):
    class Predicting(Classifier):
        def predict_step(self, batch):
            return self(batch[0]).argmax(1)

    module, loader = Predicting(call_seeded(HiddenStatesNet)), make_loader(TOKEN_DATASET)
    callback = make_callback(pool=TensorDataset(TOKENS), forward_fn=forward_fn)
    trainer = fit(module, callback, train=loader, val=loader, max_epochs=2, num_sanity_val_steps=sanity_step_count)
    trainer.predict(module, loader)
    expected = estimate(Classifier(module.net), TOKEN_DATASET).bald
    for name in ("val", "pool", "predict"):
        torch.testing.assert_close(callback.results[name].bald, expected)

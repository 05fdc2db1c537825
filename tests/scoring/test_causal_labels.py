"""Labels that repeat the inputs of a causal language model are shifted. No others are."""

import pytest
import torch
import transformers
from tiny_runs import call_seeded
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_mcdu import estimate_uncertainty

TOKENS = call_seeded(lambda: torch.randint(1, 9, (5, 7)))


class Recurrent(nn.Module):
    def __init__(self, is_bidirectional):
        super().__init__()
        self.embedding = nn.Embedding(9, 8)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=is_bidirectional)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.LazyLinear(9))

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0])


@pytest.mark.parametrize(
    ("make_model", "labels", "is_shifted"),
    [
        (lambda: Recurrent(False), TOKENS, True),
        (lambda: Recurrent(False), TOKENS.where(torch.arange(7) > 2, -100), True),
        (lambda: Recurrent(False), TOKENS.roll(-1, 1), False),
        (lambda: nn.Sequential(Recurrent(False), nn.ConstantPad2d((0, 0, 1, -1), 0)), TOKENS, False),
        (lambda: Recurrent(True), TOKENS, False),
        (lambda: nn.Sequential(nn.Embedding(9, 9), nn.Dropout(0.2)), TOKENS, False),
    ],
    ids=["causal", "with a prompt", "shifted labels", "shifted outputs", "bidirectional", "position-wise"],
)
def test_only_a_causal_model_s_own_inputs_are_shifted(make_model, labels, is_shifted):
    model = call_seeded(make_model).eval()
    logits = model(TOKENS).detach().transpose(1, 2)
    expected = cross_entropy(logits[..., :-1], labels[:, 1:]) if is_shifted else cross_entropy(logits, labels)
    result = estimate_uncertainty(model, [(TOKENS[:3], labels[:3]), (TOKENS[3:], labels[3:])], 3, task="tokens")
    assert result.summary["dropout_off_nll"] == pytest.approx(float(expected), rel=1e-5)


def test_the_nll_is_that_of_a_hugging_face_model_s_own_loss():
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, initializer_range=0.5
    )
    model = call_seeded(lambda: transformers.GPT2LMHeadModel(config)).eval()
    mask = (torch.arange(7) < torch.tensor([7, 3, 5, 6, 4])[:, None]).long()
    batch = {"input_ids": TOKENS, "attention_mask": mask, "labels": TOKENS.where(mask == 1, -100)}
    result = estimate_uncertainty(model, [batch], 3, task="tokens")
    assert result.summary["dropout_off_nll"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)

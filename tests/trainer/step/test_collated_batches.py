"""Batches that a `collate_fn` makes of Python lists, arrays, sparse tensors or sequences of unequal length."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from user_step_reference import Expected, UserModule, assert_scored_correctly, draw_label, make_mlp, to_two_logits


class TagLists(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_mlp(6, 5)

    def make_sample(self):
        return torch.randn(6), torch.randperm(5)[: 1 + draw_label(3)].tolist()

    @staticmethod
    def collate(samples):
        inputs, tag_lists = zip(*samples, strict=True)
        return torch.stack(inputs), list(tag_lists)

    def encode_tags(self, tag_lists):
        target = torch.zeros(len(tag_lists), 5)
        for row, tags in enumerate(tag_lists):
            target[row, tags] = 1
        return target

    def compute_loss(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0]), self.encode_tags(batch[1]))

    def compute_expected(self, batch):
        return [Expected("multilabel", to_two_logits(self(batch[0])), self.encode_tags(batch[1]))]


class SparseInputs(TagLists):
    def make_sample(self):
        return torch.randn(6).relu(), draw_label(5)

    @staticmethod
    def collate(samples):
        inputs, labels = default_collate(samples)
        return inputs.to_sparse(), labels

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].to_dense(), batch[1]

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def compute_expected(self, batch):
        return [Expected("multiclass", self(batch[0].to_dense()), batch[1])]


class Arrays(SparseInputs):
    @staticmethod
    def collate(samples):
        return [column.numpy() for column in default_collate(samples)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch

    def compute_loss(self, batch):
        return F.cross_entropy(self(torch.from_numpy(batch[0])), torch.from_numpy(batch[1]))

    def validation_step(self, batch, batch_idx):
        self.is_correct = self(torch.from_numpy(batch[0])).argmax(1).numpy() == batch[1]

    def compute_expected(self, batch):
        return [Expected("multiclass", self(torch.from_numpy(batch[0])), torch.from_numpy(batch[1]))]


class Bags(TagLists):
    input_fields = (0,)

    def make_sample(self):
        return torch.randn(2 + draw_label(4), 6), draw_label(5)

    @staticmethod
    def collate(samples):
        return [list(column) for column in zip(*samples, strict=True)]

    def forward(self, bag):
        return self.net(bag).mean(0)

    def predict_step(self, batch, batch_idx):
        return torch.stack([self(bag) for bag in batch[0]])

    def compute_loss(self, batch):
        return F.cross_entropy(self.predict_step(batch, 0), torch.stack(batch[1]))

    def compute_expected(self, batch):
        return [Expected("multiclass", self.predict_step(batch, 0), torch.stack(batch[1]))]


class BitForEachPosition(UserModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(9, 6), make_mlp(6, 1), nn.Flatten())

    def make_sample(self):
        tokens = torch.randint(1, 9, (3 + draw_label(20),))
        return tokens, tokens % 2

    @staticmethod
    def collate(samples):
        return [pad_sequence(list(column), batch_first=True) for column in zip(*samples, strict=True)]

    def compute_loss(self, batch):
        tokens, labels = batch
        return F.binary_cross_entropy_with_logits(self(tokens)[tokens > 0], labels[tokens > 0].float())

    def compute_expected(self, batch):
        return [Expected("tokens", to_two_logits(self(batch[0])), batch[1], batch[0] > 0)]


class BitForNextPosition(BitForEachPosition):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(9, 6), make_mlp(6, 9))

    def compute_logits(self, tokens):
        return self(tokens[:, :-1]).gather(2, tokens[:, 1:, None]).squeeze(2)

    def compute_loss(self, batch):
        tokens, labels = batch
        mask = tokens[:, 1:] > 0
        return F.binary_cross_entropy_with_logits(self.compute_logits(tokens)[mask], labels[:, 1:][mask].float())

    def compute_expected(self, batch):
        tokens, labels = batch
        return [Expected("tokens", to_two_logits(self.compute_logits(tokens)), labels[:, 1:], tokens[:, 1:] > 0)]


class ShiftInsideForward(BitForEachPosition):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(9, 6), make_mlp(6, 9))

    def forward(self, tokens):
        logits = self.net(tokens)
        loss = F.cross_entropy(logits[:, :-1].reshape(-1, 9), tokens[:, 1:].reshape(-1), ignore_index=0)
        return {"logits": logits, "loss": loss}

    def compute_loss(self, batch):
        return self(batch[0])["loss"]

    def compute_expected(self, batch):
        labels = batch[0][:, 1:]
        return [Expected("tokens", self(batch[0])["logits"][:, :-1], labels, labels > 0)]


@pytest.mark.parametrize(
    "module_class", [TagLists, SparseInputs, Arrays, Bags, BitForEachPosition, BitForNextPosition, ShiftInsideForward]
)
def test_the_scores_equal_those_of_a_loop(module_class):
    assert_scored_correctly(module_class)

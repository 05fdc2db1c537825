"""Text and time-series models as users write them, against a loop in plain torch."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from user_step_reference import Expected, UserModule, assert_scored_correctly, draw_label, make_mlp

VOCABULARY_SIZE = 11
TEXT_FIELDS = ("input_ids", "attention_mask")


def make_text():
    mask = (torch.arange(7) < torch.randint(3, 8, ())).long()
    return {"input_ids": torch.randint(1, VOCABULARY_SIZE, (7,)) * mask, "attention_mask": mask}


def make_bert_config(**options):
    return transformers.BertConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.2,
        **options,
    )


class BertClassifier(UserModule):
    input_fields = TEXT_FIELDS

    def __init__(self):
        super().__init__()
        self.net = transformers.BertForSequenceClassification(make_bert_config(num_labels=3))

    def make_sample(self):
        return {**make_text(), "labels": draw_label(3)}

    def forward(self, **inputs):
        return self.net(**inputs)

    def compute_loss(self, batch):
        return self(**batch)[0]

    def predict_step(self, batch, batch_idx):
        return self(**batch).logits.argmax(-1)

    def compute_expected(self, batch):
        return [Expected("multiclass", self.net(batch["input_ids"], batch["attention_mask"]).logits, batch["labels"])]


class BertTagger(BertClassifier):
    def __init__(self):
        super().__init__()
        self.net = transformers.BertForTokenClassification(make_bert_config(num_labels=4))

    def make_sample(self):
        text = make_text()
        labels = torch.randint(4, (7,)).masked_fill(text["attention_mask"] == 0, -100)
        labels[0] = -100
        return {**text, "labels": labels}

    def compute_expected(self, batch):
        logits = self.net(batch["input_ids"], batch["attention_mask"]).logits
        return [Expected("tokens", logits, batch["labels"], batch["labels"] != -100)]


class BertMeanPoolingRegressor(UserModule):
    input_fields = TEXT_FIELDS

    def __init__(self):
        super().__init__()
        self.bert = transformers.BertModel(make_bert_config())
        self.head = nn.Linear(16, 1)
        self.dropouts = nn.ModuleList(nn.Dropout(rate) for rate in (0.1, 0.2, 0.3))

    def make_sample(self):
        return {**make_text(), "score": torch.randn(())}

    def forward(self, input_ids, attention_mask):
        hidden = self.bert(input_ids, attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).expand(hidden.size()).float()
        pooled = (hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        return sum(self.head(dropout(pooled)) for dropout in self.dropouts) / 3

    def compute_loss(self, batch):
        output = self(batch["input_ids"], batch["attention_mask"])
        return torch.sqrt(nn.MSELoss()(output.view(-1), batch["score"].view(-1)))

    def predict_step(self, batch, batch_idx):
        return self(**batch).flatten()

    def compute_expected(self, batch):
        return [Expected("regression", self(batch["input_ids"], batch["attention_mask"])[:, 0], batch["score"])]


class BertMultipleChoice(BertClassifier):
    input_fields = None

    def __init__(self):
        super().__init__()
        self.net = transformers.BertForMultipleChoice(make_bert_config())

    def make_sample(self):
        return {**torch.utils.data.default_collate([make_text() for _ in range(3)]), "labels": draw_label(3)}


class BertSpans(BertClassifier):
    input_fields = None

    def __init__(self):
        super().__init__()
        self.net = transformers.BertForQuestionAnswering(make_bert_config())

    def make_sample(self):
        return {**make_text(), "start_positions": draw_label(3), "end_positions": 2 + draw_label(3)}

    def compute_expected(self, batch):
        output = self.net(batch["input_ids"], batch["attention_mask"])
        return [
            Expected("multiclass", output.start_logits, batch["start_positions"]),
            Expected("multiclass", output.end_logits, batch["end_positions"]),
        ]


class CausalLanguageModel(UserModule):
    def __init__(self):
        super().__init__()
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY_SIZE, n_embd=16, n_layer=1, n_head=2, n_positions=8, bos_token_id=1, eos_token_id=1
        )
        self.net = transformers.GPT2LMHeadModel(config)

    def make_sample(self):
        return make_text()

    def compute_loss(self, batch):
        labels = batch["input_ids"].clone()
        labels[batch["attention_mask"] == 0] = -100
        return self.net(**batch, labels=labels).loss

    def compute_expected(self, batch):
        logits = self.net(**batch).logits
        return [Expected("tokens", logits[:, :-1], batch["input_ids"][:, 1:], batch["attention_mask"][:, 1:])]


class T5Summariser(UserModule):
    def __init__(self):
        super().__init__()
        config = transformers.T5Config(
            vocab_size=VOCABULARY_SIZE, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
        self.net = transformers.T5ForConditionalGeneration(config)

    def make_sample(self):
        return {**make_text(), "target_ids": make_text()["input_ids"][:5]}

    def compute_loss(self, batch):
        labels = batch["target_ids"]
        labels[labels[:, :] == 0] = -100
        return self.net(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss

    def compute_expected(self, batch):
        target = batch["target_ids"]
        decoder_ids = F.pad(target[:, :-1], (1, 0))
        logits = self.net(batch["input_ids"], batch["attention_mask"], decoder_input_ids=decoder_ids).logits
        return [Expected("tokens", logits, target, target != 0)]


class RecurrentModule(UserModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 8, padding_idx=0)
        self.rnn = nn.GRU(8, 12, batch_first=True)
        self.head = make_mlp(12, VOCABULARY_SIZE)


class PackedTagger(RecurrentModule):
    @staticmethod
    def collate(samples):
        words, tags = zip(*samples, strict=True)
        lengths = torch.tensor([len(sentence) for sentence in words])
        return pad_sequence(words, batch_first=True), pad_sequence(tags, batch_first=True), lengths

    def make_sample(self):
        return tuple(torch.randint(1, VOCABULARY_SIZE, (2, int(torch.randint(3, 9, ())))))

    def compute_loss(self, batch):
        words, tags, lengths = batch
        packed = pack_padded_sequence(self.embedding(words), lengths, batch_first=True, enforce_sorted=False)
        hidden, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        log_probs = F.log_softmax(self.head(hidden), dim=2).view(-1, VOCABULARY_SIZE)
        tags = tags.view(-1)
        mask = (tags > 0).float()
        return -torch.sum(log_probs[range(len(tags)), tags] * mask) / int(mask.sum().item())

    def compute_expected(self, batch):
        return [Expected("tokens", self.head(self.rnn(self.embedding(batch[0]))[0]), batch[1], batch[1] > 0)]


class SortedSentences(RecurrentModule):
    def make_sample(self):
        text = make_text()
        return text["input_ids"], text["attention_mask"].sum(), draw_label(VOCABULARY_SIZE)

    def compute_loss(self, batch):
        words, lengths, labels = batch
        lengths, order = lengths.sort(descending=True)
        _, hidden = self.rnn(pack_padded_sequence(self.embedding(words[order]), lengths.tolist(), batch_first=True))
        return F.cross_entropy(self.head(hidden[-1]), labels[order])

    def compute_expected(self, batch):
        hidden = self.rnn(self.embedding(batch[0]))[0]
        return [Expected("multiclass", self.head(hidden[torch.arange(len(hidden)), batch[1] - 1]), batch[2])]


class TeacherForcedBuffer(RecurrentModule):
    def make_sample(self):
        return make_text()["input_ids"], make_text()["input_ids"]

    def compute_loss(self, batch):
        source, target = batch
        _, hidden = self.rnn(self.embedding(source))
        outputs = torch.zeros(target.shape[1], len(target), VOCABULARY_SIZE, device=self.device)
        for step in range(1, target.shape[1]):
            output, hidden = self.rnn(self.embedding(target[:, step - 1 : step]), hidden)
            outputs[step] = self.head(output.squeeze(1))
        return F.cross_entropy(outputs[1:].view(-1, VOCABULARY_SIZE), target.T[1:].reshape(-1), ignore_index=0)

    def compute_expected(self, batch):
        source, target = batch
        hidden = self.rnn(self.embedding(target[:, :-1]), self.rnn(self.embedding(source))[1])[0]
        return [Expected("tokens", self.head(hidden), target[:, 1:], target[:, 1:] != 0)]


class LossPerTimeStep(TeacherForcedBuffer):
    def compute_loss(self, batch):
        source, target = batch
        _, hidden = self.rnn(self.embedding(source))
        loss = 0
        for step in range(1, target.shape[1]):
            output, hidden = self.rnn(self.embedding(target[:, step - 1 : step]), hidden)
            loss += F.cross_entropy(self.head(output[:, 0]), target[:, step], ignore_index=0, reduction="sum")
        return loss / len(target)


class Forecaster(UserModule):
    def __init__(self):
        super().__init__()
        self.net = make_mlp(10, 3)

    def make_sample(self):
        series = 50 + 5 * torch.randn(13).cumsum(0)
        return series[:10], series[10:]

    def compute_expected(self, batch):
        return [Expected("regression", self(batch[0]), batch[1])]


class InstanceNormalisedForecaster(Forecaster):
    input_fields = (0,)

    def forward(self, x):
        mean = x.mean(1, keepdim=True).detach()
        deviation = torch.sqrt(x.var(1, keepdim=True, unbiased=False) + 1e-5)
        return self.net((x - mean) / deviation) * deviation + mean

    def compute_loss(self, batch):
        forecast = self(batch[0])
        return (200 * (forecast - batch[1]).abs() / (forecast.abs() + batch[1].abs() + 1e-8)).mean()

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class TrafficForecaster(Forecaster):
    def make_sample(self):
        past, future = super().make_sample()
        if torch.rand(()) < 0.6:
            future[draw_label(3)] = 0
        return (past - 50) / 12, future

    def compute_loss(self, batch):
        x, y = batch
        forecast = self(x) * 12 + 50
        mask = (y != 0).float()
        mask /= torch.mean(mask)
        loss = torch.abs(forecast - y) * mask
        return torch.where(torch.isnan(loss), torch.zeros_like(loss), loss).mean()

    def compute_expected(self, batch):
        return [Expected("regression", self.net(batch[0]) * 12 + 50, batch[1], batch[1] != 0)]


class AutoregressiveRollout(Forecaster):
    input_fields = (0,)

    def __init__(self):
        super().__init__()
        self.net = make_mlp(10, 1)

    def forward(self, window):
        forecasts = []
        for _ in range(3):
            forecasts.append(window[:, -1:] + self.net(window / 50))
            window = torch.cat([window[:, 1:], forecasts[-1]], dim=1)
        return torch.cat(forecasts, dim=1)

    def compute_loss(self, batch):
        return F.smooth_l1_loss(self(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return {"forecast": self(batch[0]), "batch_index": batch_idx}


class VentilatorPressure(UserModule):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, num_layers=2, dropout=0.3, batch_first=True, bidirectional=True)
        self.head = nn.Linear(16, 1)

    def make_sample(self):
        exhaling = (torch.arange(6) >= torch.randint(2, 5, ())).float()
        return {"input": torch.randn(6, 3), "u_out": exhaling, "pressure": torch.randn(6) + 4 * exhaling}

    def forward(self, x):
        return self.head(self.lstm(x)[0]).squeeze(-1)

    def compute_loss(self, batch):
        weight = 1 - batch["u_out"]
        error = weight * (batch["pressure"] - self(batch["input"])).abs()
        return (error.sum(-1) / weight.sum(-1)).mean()

    def compute_expected(self, batch):
        return [Expected("regression", self(batch["input"]), batch["pressure"], batch["u_out"] == 0)]


@pytest.mark.parametrize(
    "module_class",
    [
        BertClassifier,
        BertTagger,
        BertMeanPoolingRegressor,
        BertMultipleChoice,
        BertSpans,
        CausalLanguageModel,
        T5Summariser,
        PackedTagger,
        SortedSentences,
        TeacherForcedBuffer,
        LossPerTimeStep,
        InstanceNormalisedForecaster,
        TrafficForecaster,
        AutoregressiveRollout,
        VentilatorPressure,
    ],
)
def test_scores_match_reference(module_class):
    assert_scored_correctly(module_class)

"""Hugging Face models, which compute their own loss, with its datasets and its padding collators."""

import random

import lightning as L
import torch
import transformers
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader

from benchmarks.libraries.case import Case, make_fit_fn

WORDS = ["[PAD]", "[UNK]", *"abcdefghijklmn"]
BERT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


class Transformer(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(**batch).loss, batch_size=len(batch["input_ids"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-3)


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="[UNK]"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")


def make_sentence():
    """Return token ids that mostly increase by one."""
    tokens = [random.randrange(14)]
    for _ in range(random.randint(3, 9)):
        tokens.append(tokens[-1] + random.choice([1, 1, 1, 2]))
    return [2 + token % 14 for token in tokens]


def make_text_fit_fn(model, collator, label=None):
    """Return a ``Case.fit``, and the validation sentences without their labels."""
    disable_progress_bars()
    rows = Dataset.from_dict({"input_ids": [make_sentence() for _ in range(192)]})
    rows = rows.map(lambda row: {"attention_mask": [1] * len(row["input_ids"])})
    labelled = rows.map(lambda row: {"labels": label(row["input_ids"])}) if label else rows
    train = DataLoader(labelled.select(range(128)), 16, shuffle=True, collate_fn=collator)
    val = DataLoader(labelled.select(range(128, 192)), 16, collate_fn=collator)
    return make_fit_fn(Transformer(model), train, val, epochs=3), rows.select(range(128, 192))


def get_logits_and_labels(module, batch):
    return module(**batch).logits, batch["labels"]


def make_classifier_case():
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=16, num_labels=3, **BERT))
    fit, pool = make_text_fit_fn(model, transformers.DataCollatorWithPadding(make_tokenizer()), lambda ids: ids[0] % 3)
    return Case(fit, get_logits_and_labels, pool)


def make_token_classifier_case():
    model = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=16, num_labels=3, **BERT))
    collator = transformers.DataCollatorForTokenClassification(make_tokenizer())
    fit, pool = make_text_fit_fn(model, collator, lambda ids: [-100, *(token % 3 for token in ids[:-1])])
    return Case(fit, get_logits_and_labels, pool, lambda batch: batch["attention_mask"].bool())


def make_causal_model_case():
    sizes = {"vocab_size": 16, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    fit, pool = make_text_fit_fn(model, transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False))

    def predict(module, batch):
        logits, labels = get_logits_and_labels(module, batch)
        return logits[:, :-1], labels[:, 1:]

    return Case(fit, predict, pool, lambda batch: batch["attention_mask"][:, 1:].bool())


def make_sequence_to_sequence_case():
    """It has no pool, since the decoder reads the labels."""
    sizes = {"vocab_size": 16, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    collator = transformers.DataCollatorForSeq2Seq(make_tokenizer(), model=model)
    fit, _ = make_text_fit_fn(model, collator, lambda ids: (ids[:2] * 5)[: 14 - len(ids)])
    return Case(fit, get_logits_and_labels)


CASES = {
    "BERT, sequence classification": make_classifier_case,
    "BERT, token classification": make_token_classifier_case,
    "GPT-2, causal language model": make_causal_model_case,
    "T5, sequence to sequence": make_sequence_to_sequence_case,
}

"""Find the reviews on which a pretrained Hugging Face sentiment classifier is most uncertain.

Run ``python examples/huggingface.py``. It needs transformers, and downloads the model (270 MB) once.
The callback reads the tokenizer's batches and the model's output as they are.
"""

from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_mcdu import MCDropoutUncertaintyCallback

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# A language model wrote these sentences, and they are model-labelled (1: positive). They are no benchmark.
REVIEWS = [
    ("A warm, funny film that I would gladly see again.", 1),
    ("The acting is superb and the ending is earned.", 1),
    ("Every scene is a small delight.", 1),
    ("Dull, loud and an hour too long.", 0),
    ("The plot makes no sense and the jokes fall flat.", 0),
    ("A waste of a fine cast.", 0),
    ("I expected to hate it, and I was wrong.", 1),
    ("It is not nearly as bad as the trailer suggests.", 1),
    ("Slow to start, but it gets there.", 1),
    ("I have not slept so well in years.", 0),
    ("The best thing about it was the popcorn.", 0),
    ("It has its moments, just not many.", 0),
]


class Sentiment(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL)

    def forward(self, **inputs: torch.Tensor) -> Any:
        return self.model(**inputs)

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("val_loss", self(**batch).loss, batch_size=len(batch["labels"]))


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    dataset = [{**tokenizer(text), "label": label} for text, label in REVIEWS]
    loader = DataLoader(dataset, 6, collate_fn=DataCollatorWithPadding(tokenizer))

    callback = MCDropoutUncertaintyCallback(class_names=["negative", "positive"], top_k=5)
    L.Trainer(callbacks=[callback]).validate(Sentiment(), loader, verbose=False)

    result = callback.results["val"]
    print(result.report())
    print("\nThe passes disagree most on:")
    for index, bald in zip(result.queue, result.bald[result.rows(result.queue)], strict=True):
        print(f"  BALD {bald:.3f}  {REVIEWS[index][0]}")


if __name__ == "__main__":
    main()

"""Real images and texts as the features of pretrained networks, from Hugging Face. They are cached on disk."""

import csv
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from joblib import Memory

from benchmarks.image_sets import load_fashion_mnist, load_mnist

cached = Memory(Path(tempfile.gettempdir()) / "lightning-mcdu-features", verbose=0).cache


@cached
@torch.no_grad()
def load_resnet_features(name, count):
    """Return ResNet-18 features, [count, 512], and labels of random "fashion" or "mnist" images at 64 x 64 pixels."""
    import timm

    images, labels = load_fashion_mnist("test") if name == "fashion" else load_mnist()
    selected = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:count]
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(backbone.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    features = [
        backbone((F.interpolate(batch, 64, mode="bilinear") - mean) / std) for batch in images[selected].split(100)
    ]
    return torch.cat(features), labels[selected]


@cached
@torch.no_grad()
def load_banking77(directory, count):
    """Return MiniLM sentence embeddings, [count, 384], and labels of random queries of Banking77's train.csv."""
    from transformers import AutoModel, AutoTokenizer

    with (Path(directory) / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in rows})
    selected = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]
    rows = sorted((rows[position] for position in selected), key=lambda row: len(row["text"]))  # for little padding
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    features = []
    for start in range(0, len(rows), 100):
        tokens = tokenizer([row["text"] for row in rows[start : start + 100]], padding=True, return_tensors="pt")
        features.append(F.normalize((encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)))
    return torch.cat(features), torch.tensor([classes.index(row["category"]) for row in rows])

"""The models of the speed benchmark, with random weights and inputs."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import nn


class Case(NamedTuple):
    name: str
    target: float  # the target speedup over the best peer
    build: Callable[[], nn.Module]
    sample: tuple[int, ...] | int  # the shape of one sample, or a number of tokens
    count: int
    batch_size: int
    task: str | None = None

    def make_inputs(self):
        if isinstance(self.sample, int):
            return torch.randint(1000, (self.count, self.sample))
        return torch.randn(self.count, *self.sample)


def make_mlp(*widths):
    layers = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def make_resnet(name):
    model = torchvision.models.get_model(name)
    model.fc = nn.Sequential(nn.Dropout(), nn.Linear(model.fc.in_features, 10))
    return model


def make_cnn(channels, side, dropout=None, hidden=128):
    layers = []
    for inputs, outputs in pairwise(channels):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [dropout(0.2)] if dropout else []
        side //= 2
    dense = make_mlp(channels[-1] * side * side, hidden, 10)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.25), dense)


class UNet(nn.Module):
    def __init__(self, width, throughout):
        super().__init__()

        def make_block(inputs, outputs, dropout=throughout):
            halves = [
                [nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()] for n in (inputs, outputs)
            ]
            return nn.Sequential(*halves[0], *halves[1], nn.Dropout2d(0.2) if dropout else nn.Identity())

        self.down = nn.ModuleList([make_block(3, width), make_block(width, 2 * width)])
        self.middle = make_block(2 * width, 4 * width, True)
        self.up = nn.ModuleList([make_block(6 * width, 2 * width), make_block(3 * width, width)])
        self.head = nn.Conv2d(width, 4, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear"), skips.pop()], 1))
        return self.head(x)


class Bert(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        sizes = {"num_hidden_layers": layers, "num_attention_heads": width // 64, "intermediate_size": 4 * width}
        self.bert = transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=1000, hidden_size=width, **sizes)
        )

    def forward(self, tokens):
        return self.bert(tokens).logits


class Encoder(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 5)
        self.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width), layers, None, False)

    def forward(self, tokens):
        # Time first: with batch_first=True, the peers get torch's fused kernel and no dropout at all.
        return self.head(self.stack(self.embed(tokens.T)).mean(0))


class Recurrent(nn.Module):
    def __init__(self, rnn_type, width, packed=False):
        super().__init__()
        self.embed, self.head = nn.Sequential(nn.Embedding(1000, 64), nn.Dropout(0.2)), make_mlp(width, 64, 5)
        self.rnn, self.packed = rnn_type(64, width, 2, dropout=0.2, batch_first=True), packed

    def forward(self, tokens):
        x = self.embed(tokens)
        if not self.packed:
            return self.head(self.rnn(x)[0][:, -1])
        lengths = (tokens.shape[1] - tokens[:, 0] % 8).cpu()
        return self.head(self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][-1])


class Branching(nn.Module):
    """Control flow on a value that varies by pass, which vmap rejects."""

    def __init__(self):
        super().__init__()
        self.net = make_mlp(64, 256, 128, 10)

    def forward(self, x):
        out = self.net(x)
        return out if out.isfinite().all() else out.nan_to_num()


TUNED = [
    Case("ResNet-18, dropout head", 6, lambda: make_resnet("resnet18"), (3, 96, 96), 128, 16),
    Case("MobileNetV3-small", 6, lambda: torchvision.models.mobilenet_v3_small(num_classes=10), (3, 128, 128), 128, 32),
    Case("MLP 2-64-3, one batch", 4, lambda: make_mlp(2, 64, 3), (2,), 256, 256),
    Case("MLP 2-64-3", 4, lambda: make_mlp(2, 64, 3), (2,), 25_600, 256),
    Case("MLP 784-512-256-10", 4, lambda: make_mlp(784, 512, 256, 10), (784,), 4096, 256),
    Case("CNN, dense dropout", 4, lambda: make_cnn((1, 32, 64), 28), (1, 28, 28), 512, 128),
    Case("CNN, Dropout2d throughout", 2, lambda: make_cnn((3, 32, 64, 128), 32, nn.Dropout2d), (3, 32, 32), 256, 64),
    Case("U-Net, bottleneck dropout", 2, lambda: UNet(16, False), (3, 64, 64), 16, 8, "segmentation"),
    Case("BERT 256 wide", 1.25, lambda: Bert(256, 4), 64, 32, 16),
    Case("BERT 768 wide", 1.25, lambda: Bert(768, 2), 64, 8, 4),
    Case("LSTM", 1, lambda: Recurrent(nn.LSTM, 128), 32, 128, 32),
    Case("GRU, packed", 1, lambda: Recurrent(nn.GRU, 128, True), 32, 128, 32),
    Case("MLP that vmap rejects", 1, Branching, (64,), 4096, 128),
]
HELD_OUT = [
    Case("ResNet-50, dropout head", 6, lambda: make_resnet("resnet50"), (3, 128, 128), 24, 4),
    Case("MLP 100-256-256-256-20", 4, lambda: make_mlp(100, 256, 256, 256, 20), (100,), 5000, 500),
    Case("CNN 48 px, dense dropout", 4, lambda: make_cnn((3, 24, 48, 96), 48, hidden=256), (3, 48, 48), 300, 50),
    Case("CNN, Dropout throughout", 2, lambda: make_cnn((3, 48, 96), 40, nn.Dropout), (3, 40, 40), 120, 40),
    Case("U-Net, dropout throughout", 2, lambda: UNet(12, True), (3, 128, 96), 8, 4, "segmentation"),
    Case("TransformerEncoder 128 wide", 1.25, lambda: Encoder(128, 3), 100, 48, 24),
    Case("GRU 256 wide", 1, lambda: Recurrent(nn.GRU, 256), 20, 100, 50),
]


def make_timm_factory(name, **rates):
    return lambda: timm.create_model(name, num_classes=10, **rates)


class HuggingFaceConvNext(nn.Module):
    """Its drop path makes a mask from uniform noise, where timm's calls ``bernoulli_``."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2], "num_labels": 10}
        config = transformers.ConvNextConfig(drop_path_rate=0.1, layer_scale_init_value=0.1, **sizes)
        self.net = transformers.ConvNextForImageClassification(config)

    def forward(self, x):
        return self.net(x).logits


STOCHASTIC_DEPTH = [
    Case("Hugging Face ConvNeXt, drop path", 2.5, HuggingFaceConvNext, (3, 96, 96), 32, 16),
    Case(
        "ViT-tiny, drop path",
        2.5,
        make_timm_factory("vit_tiny_patch16_224", img_size=96, drop_path_rate=0.1),
        (3, 96, 96),
        32,
        16,
    ),
    Case("ConvNeXt-atto, drop path", 2.5, make_timm_factory("convnext_atto", drop_path_rate=0.1), (3, 96, 96), 32, 16),
    Case(
        "Swin-T, drop path",
        2.5,
        make_timm_factory("swin_tiny_patch4_window7_224", img_size=64, drop_path_rate=0.1),
        (3, 64, 64),
        16,
        8,
    ),
    Case(
        "EfficientNet-B0, drop path",
        2.5,
        make_timm_factory("efficientnet_b0", drop_path_rate=0.2, drop_rate=0.2),
        (3, 96, 96),
        32,
        16,
    ),
]

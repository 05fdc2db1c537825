"""Tiny models, each with one kind of stochastic site, and the path that each should take."""

import random
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_mcdu import estimate_uncertainty

BATCH = 5


class Custom(nn.Module):
    """``function(self, *inputs)`` as a module."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def make_mlp_around(layer, width=16):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), layer, nn.Linear(width, 3))


def make_spatial_case(layer, axes):
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    return nn.Sequential(conv(2, 6, 1), layer, nn.Flatten(), nn.Linear(6 * 3**axes, 3)), (
        torch.randn(BATCH, 2, *[3] * axes),
    )


def make_rows():
    return (torch.randn(BATCH, 6),)


def make_sequences():
    """Return sequences whose length equals the batch size, so that the two axes can be confused."""
    lengths = torch.tensor([3, 5, 2, 4, 5])
    return torch.randn(BATCH, 5, 8), torch.arange(5) >= lengths[:, None]


def get_run_info(model, inputs, **keywords):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "MC dropout found no (stochastic|target)")
        return estimate_uncertainty(
            model, [inputs], 8, forward_fn=call_model, target_fn=lambda _: None, **keywords
        ).info


def call_model(model, inputs):
    output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    return getattr(output, "logits", output)


def make_attention_case(batch_first, need_weights):
    def forward(self, x, padding):
        x = x if batch_first else x.transpose(0, 1)
        out = self.attention(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]
        return out.mean(1 if batch_first else 0)

    return Custom(forward, attention=nn.MultiheadAttention(8, 2, 0.4, batch_first=batch_first)), make_sequences()


def make_sdpa_case(**options):
    def forward(self, x, padding):
        q = self.project(x).unflatten(-1, (4, 4)).transpose(1, 2)
        k = q[:, :2] if options.get("enable_gqa") else q
        mask = None if options.get("is_causal") else ~(padding[:, None, None] | padding[:, None, :, None])
        return F.scaled_dot_product_attention(q, k, k, mask, 0.3 if self.training else 0.0, **options).mean((1, 2))

    return Custom(forward, project=nn.Linear(8, 16)), make_sequences()


def make_transformer_case(kind, batch_first):
    def forward(self, x, padding):
        x = x if batch_first else x.transpose(0, 1)
        if kind == "encoder":
            out = self.stack(x, src_key_padding_mask=padding)
        else:
            out = self.stack(x, x.flip(-1), tgt_key_padding_mask=padding, memory_key_padding_mask=padding)
        return self.head(out.mean(1 if batch_first else 0))

    if kind == "encoder":
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=batch_first)
        stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
    else:
        stack = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, 0.3, batch_first=batch_first), 1)
    return Custom(forward, stack=stack, head=nn.Linear(8, 3)), make_sequences()


def make_recurrent_case(kind, packed=False, batch_first=True, **options):
    def forward(self, x, padding):
        if packed:
            x = pack_padded_sequence(x, (~padding).sum(1).cpu(), batch_first=True, enforce_sorted=False)
        out, state = self.rnn(x if batch_first else x.transpose(0, 1))
        out = pad_packed_sequence(out, batch_first=True)[0] if packed else out
        last = state[0] if isinstance(state, tuple) else state
        return torch.cat([out.sum(1 if batch_first else 0), last[-1]], 1)

    return Custom(forward, rnn=kind(8, 6, 3, dropout=0.4, batch_first=batch_first, **options)), make_sequences()


def make_hugging_face_case(family, **options):
    import transformers

    sizes = {"vocab_size": 30, "num_labels": 3, "initializer_range": 0.4}
    if family == "bert":
        sizes |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    else:
        sizes |= {"d_model": 8, "init_std": 0.4, "dropout": 0.0}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    implementation = options.pop("attention", "sdpa")
    config = transformers.AutoConfig.for_model(family, **sizes | options)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation=implementation)
    tokens = torch.randint(3, 30, (BATCH, 5))
    tokens[:, 1] = 2  # BART classifies from its end-of-sequence token
    return model, {"input_ids": tokens, "attention_mask": (~make_sequences()[1]).long()}


def make_timm_case(name, **options):
    import timm

    if name == "vit":
        sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 3}
        model = timm.models.VisionTransformer(**sizes, **options)
        for weight in model.parameters():
            nn.init.normal_(weight, std=0.5)
    else:
        model = timm.models.ResNet(
            timm.models.resnet.BasicBlock, (1, 1, 1, 1), 3, channels=(8, 8, 8, 8), zero_init_last=False, **options
        )
    return model, (torch.randn(BATCH, 3, 8, 8),)


def make_stochastic_depth_case(mode):
    from torchvision.ops import StochasticDepth

    return make_mlp_around(Custom(lambda m, x: x + m.depth(x.sin()), depth=StochasticDepth(0.4, mode))), make_rows()


def make_noise_case(function):
    return make_mlp_around(Custom(lambda m, x: function(x) if m.training else x)), make_rows()


def make_unet_case(edit=lambda joined: joined):
    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.max_pool2d(skip, 2))
        out = self.up(edit(torch.cat([F.interpolate(low, scale_factor=2.0, mode="bilinear"), skip], dim=1)))
        return out.view(len(x), -1)

    down = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    middle = nn.Sequential(nn.Dropout(0.3), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4))
    return Custom(forward, down=down, middle=middle, up=nn.Conv2d(8, 2, 1)), (torch.randn(BATCH, 1, 4, 4),)


def make_weight_drop_case(assign):
    def forward(self, x, _):
        assign(self.rnn, F.dropout(self.raw, 0.5, self.training))
        return self.rnn(x)[0][:, -1]

    return Custom(forward, rnn=nn.LSTM(8, 6, batch_first=True), raw=nn.Parameter(torch.randn(24, 6))), make_sequences()


WEIGHT_DROPS = {
    "as a new parameter": lambda rnn, weight: setattr(rnn, "weight_hh_l0", nn.Parameter(weight)),
    "as new data": lambda rnn, weight: setattr(rnn.weight_hh_l0, "data", weight),
    "in place": lambda rnn, weight: rnn.weight_hh_l0.data.copy_(weight),
}


def add_in_place(self, x):
    x += self.drop(x.sin())
    return x


def drop_as_statement(self, x):
    F.dropout(x, 0.4, self.training, inplace=True)
    return x


def script_model(model, inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit._script.script(model), inputs  # public up to torch 2.15


def export_model(model, inputs):
    """Return a graph with the mode of ``model`` built in, for batches of any size."""
    return torch.export.export(model, inputs, dynamic_shapes=[{0: torch.export.Dim.AUTO}] * len(inputs)).module()


class Case(NamedTuple):
    build: object
    path: str | None = "vectorised"  # None: it depends on the version of the library
    masks: str = "per sample"


ZOO = {
    "dropout": Case(lambda: (make_mlp_around(nn.Dropout(0.3)), make_rows())),
    "wide": Case(lambda: (make_mlp_around(nn.Dropout(0.3), 1500), make_rows())),
    "on the input, in place": Case(
        lambda: (nn.Sequential(nn.Dropout(0.3, inplace=True), nn.Linear(6, 3)), make_rows())
    ),
    "in place, result unused": Case(lambda: (make_mlp_around(Custom(drop_as_statement)), make_rows()), "stacked"),
    "added in place": Case(lambda: (make_mlp_around(Custom(add_in_place, drop=nn.Dropout(0.4))), make_rows())),
    "functional": Case(lambda: (make_mlp_around(Custom(lambda m, x: F.dropout(x, 0.3, m.training))), make_rows())),
    "torch.dropout": Case(
        lambda: (make_mlp_around(Custom(lambda m, x: torch.dropout(x, 0.3, m.training))), make_rows())
    ),
    "always on": Case(lambda: (make_mlp_around(Custom(lambda m, x: F.dropout(x, 0.3, True))), make_rows())),
    "guarded": Case(lambda: make_noise_case(lambda x: F.dropout(x, 0.3))),
    "guarded by a parent": Case(
        lambda: (
            make_mlp_around(Custom(lambda m, x: m.inner(x) if m.training else x, inner=nn.Sequential(nn.Dropout()))),
            make_rows(),
        )
    ),
    "one module twice": Case(
        lambda: (make_mlp_around(Custom(lambda m, x: m.drop(m.drop(x)), drop=nn.Dropout(0.3))), make_rows())
    ),
    "dropout1d": Case(lambda: make_spatial_case(nn.Dropout1d(0.3), 1)),
    "dropout2d": Case(lambda: make_spatial_case(nn.Dropout2d(0.3), 2)),
    "dropout3d": Case(lambda: make_spatial_case(nn.Dropout3d(0.3, inplace=True), 3)),
    "alpha": Case(lambda: (make_mlp_around(nn.AlphaDropout(0.3)), make_rows())),
    "feature alpha": Case(lambda: make_spatial_case(nn.FeatureAlphaDropout(0.3), 2)),
    "dropped weights": Case(
        lambda: (
            Custom(lambda m, x: F.linear(x, F.dropout(m.fc.weight, 0.3, m.training)), fc=nn.Linear(6, 3)),
            make_rows(),
        )
    ),
    **{
        f"weight drop {how}": Case(partial(make_weight_drop_case, assign), "loop")
        for how, assign in WEIGHT_DROPS.items()
    },
    "unet": Case(make_unet_case),
    "unet that edits its concatenation": Case(lambda: make_unet_case(torch.sin_)),
    "attention": Case(lambda: make_attention_case(True, False)),
    "attention with weights, time first": Case(lambda: make_attention_case(False, True)),
    "sdpa with dead rows": Case(make_sdpa_case),
    "sdpa causal, grouped": Case(lambda: make_sdpa_case(is_causal=True, enable_gqa=True, scale=0.7)),
    "encoder": Case(lambda: make_transformer_case("encoder", True)),
    "encoder, time first": Case(lambda: make_transformer_case("encoder", False)),
    "decoder": Case(lambda: make_transformer_case("decoder", True)),
    "decoder, time first": Case(lambda: make_transformer_case("decoder", False)),
    "lstm": Case(lambda: make_recurrent_case(nn.LSTM, bidirectional=True)),
    "gru, time first": Case(lambda: make_recurrent_case(nn.GRU, batch_first=False)),
    "rnn": Case(lambda: make_recurrent_case(nn.RNN)),
    "packed lstm": Case(lambda: make_recurrent_case(nn.LSTM, packed=True), "stacked", "per batch"),
    "packed gru": Case(lambda: make_recurrent_case(nn.GRU, packed=True, bidirectional=True), "stacked", "per batch"),
    "bert hidden": Case(lambda: make_hugging_face_case("bert", hidden_dropout_prob=0.2)),
    "bert sdpa": Case(lambda: make_hugging_face_case("bert", attention_probs_dropout_prob=0.4)),
    "bert eager": Case(lambda: make_hugging_face_case("bert", attention_probs_dropout_prob=0.4, attention="eager")),
    "bart": Case(lambda: make_hugging_face_case("bart", dropout=0.2), None),
    "bart layerdrop": Case(lambda: make_hugging_face_case("bart", decoder_layers=2, decoder_layerdrop=0.4), "loop"),
    "timm drop_rate": Case(lambda: make_timm_case("resnet", drop_rate=0.3)),
    "timm attention": Case(lambda: make_timm_case("vit", attn_drop_rate=0.4)),
    "timm drop path": Case(lambda: make_timm_case("vit", drop_path_rate=0.4)),
    "stochastic depth by row": Case(lambda: make_stochastic_depth_case("row")),
    "stochastic depth by batch": Case(lambda: make_stochastic_depth_case("batch")),
    "gaussian noise": Case(lambda: make_noise_case(lambda x: x * (1 + 0.5 * torch.randn_like(x)))),
    "uniform noise": Case(lambda: make_noise_case(lambda x: x + torch.empty_like(x).uniform_(-1, 2))),
    "mask from rand": Case(lambda: make_noise_case(lambda x: x * (torch.rand(x.shape, device=x.device) > 0.3) / 0.7)),
    "rrelu": Case(lambda: (make_mlp_around(nn.RReLU(0.0, 1.0)), make_rows()), "stacked", "per batch"),
    "numpy noise": Case(
        lambda: make_noise_case(lambda x: x + x.new_tensor(np.random.randn(*x.shape))), "loop", "per batch"
    ),
    "python noise": Case(lambda: make_noise_case(lambda x: x * random.choice([0.5, 1.5])), "loop", "per batch"),
    "scripted": Case(
        lambda: script_model(make_mlp_around(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.3))), make_rows()),
        "stacked",
        "per batch",
    ),
}


def build_case(name):
    torch.manual_seed(0)
    model, inputs = ZOO[name].build()
    return model.eval(), inputs

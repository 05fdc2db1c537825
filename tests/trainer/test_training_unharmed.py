"""Training is bit-identical with and without the callback."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from tiny_runs import (
    BucketSampler,
    Classifier,
    SampleDataset,
    Stream,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
)
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, default_collate


class Augment:
    """Draws from the global generators and from its own."""

    def __init__(self):
        self.own = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)

    def __call__(self, x, y, position):
        noise = random.random() + np.random.rand() + self.own[1].random() + self.own[2].random()
        return x + noise + torch.rand(4) + torch.rand(4, generator=self.own[0]), y

    def __getstate__(self):
        """Torch cannot send a generator to a worker that is not forked, so its state goes as an array."""
        return self.own[0].get_state().numpy(), *self.own[1:]

    def __setstate__(self, state):
        self.own = torch.Generator().set_state(torch.from_numpy(state[0])), *state[1:]


class NoisyCollate:
    def __init__(self):
        self.generator = np.random.default_rng(2)

    def __call__(self, samples):
        x, y = default_collate(samples)
        return x + self.generator.random(), y


class AugmentsOnDevice(Classifier):
    def __init__(self):
        super().__init__()
        self.generator, self.transfers = torch.Generator().manual_seed(3), 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        return batch[0] + torch.rand(4, generator=self.generator) + torch.rand(4) + self.transfers / 10, batch[1]


def _make_stateful_model():
    layers = spectral_norm(nn.Linear(4, 8)), nn.BatchNorm1d(8), nn.Dropout(0.3), FakeQuantize(), nn.Linear(8, 3)
    return Classifier(nn.Sequential(*layers))


def _share_loader(make):
    return lambda: (Classifier(), *[make()] * 3)


CONFIGURATIONS = {  # the model, and the loaders for training, for validation, and for the pool and a probe
    "augmentation": _share_loader(lambda: make_loader(SampleDataset(shape=Augment()), shuffle=True)),
    "own generator": _share_loader(lambda: make_loader(shuffle=True, generator=torch.Generator().manual_seed(0))),
    "collate": _share_loader(lambda: make_loader(collate_fn=NoisyCollate())),
    "batch sampler": lambda: (
        Classifier(),
        make_loader(),
        *[DataLoader(make_dataset(), batch_sampler=BucketSampler())] * 2,
    ),
    "persistent workers": lambda: (
        Classifier(),
        make_loader(),
        *[make_loader(SampleDataset(shape=Augment()), num_workers=1, persistent_workers=True)] * 2,
    ),
    "persistent stream": lambda: (
        Classifier(),
        make_loader(),
        *[make_loader(Stream(SampleDataset(shape=Augment())), num_workers=1, persistent_workers=True)] * 2,
    ),
    "transfer hook": lambda: (AugmentsOnDevice(), make_loader(), make_loader(), make_loader()),
    "stateful layers": lambda: (
        call_seeded(_make_stateful_model),
        make_loader(),
        make_loader(),
        make_loader(make_dataset(seed=5)),
    ),
    "pool only": lambda: (
        call_seeded(_make_stateful_model),
        make_loader(shuffle=True),
        (),
        make_loader(SampleDataset(shape=Augment())),
    ),
}


def get_state(model):
    flags = [module.training for module in model.modules()]
    draws = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1].tolist(), np.random.get_state()[2]
    return {key: value.clone() for key, value in model.state_dict().items()}, flags, draws


def _train(case, scored):
    L.seed_everything(0, verbose=False)
    model, train, val, extra = CONFIGURATIONS[case]()
    callback = make_callback(pool=extra, probes={} if "persistent" in case else {"probe": extra})
    logger = case == "augmentation" and L.pytorch.loggers.TensorBoardLogger(".")
    run = make_trainer(*[callback] * scored, max_epochs=2, logger=logger)
    run.fit(model, train, None if val == () else val)
    assert not scored or len(callback.results["pool"]) == 21
    return get_state(model), run.optimizers[0].state_dict()["state"], model.losses


@pytest.mark.parametrize("case", CONFIGURATIONS)
def test_training_is_bit_identical(case, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what `seed_everything` sets is undone
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    torch.testing.assert_close(_train(case, True), _train(case, False), rtol=0, atol=0)


def test_state_is_restored_after_an_exception():
    def fail(module, batch):
        output = module(batch[0]) + random.random() + np.random.rand() + torch.rand(())
        if (batch[0] == 99).any():
            raise RuntimeError("bad batch")
        return output

    model, data = call_seeded(_make_stateful_model), make_dataset()
    model.net[1].eval()
    data.tensors[0][-1] = 99
    before = get_state(model)
    with pytest.raises(RuntimeError, match="bad batch"):
        estimate(model, data, batch_size=8, forward_fn=fail)
    torch.testing.assert_close(get_state(model), before, rtol=0, atol=0)

    with pytest.warns(UserWarning, match="skipped the set 'pool'.*bad batch"):
        fit(model, make_callback(pool=make_loader(data), forward_fn=fail), val=())
    assert get_state(model)[1] == before[1]
    assert "log" not in vars(model)


def test_a_backbone_in_eval_mode_stays_deterministic_also_from_a_checkpoint():
    class Frozen(Classifier):
        def on_train_epoch_start(self):
            self.net[0].eval()

    model, callback = Frozen(nn.Sequential(make_mlp(4), make_mlp())), make_callback()
    fit(model, callback).save_checkpoint("last.ckpt")
    make_trainer(loaded := make_callback()).validate(
        Frozen(nn.Sequential(make_mlp(4), make_mlp())), make_loader(), "last.ckpt", verbose=False
    )
    for each in (callback, loaded):
        assert [site.module for site in each.results["val"].info.sites] == ["net.1.1"]


def test_training_goes_on_after_validate_in_inference_mode():
    plain, scored, callback = Classifier(), Classifier(), make_callback(pool=make_dataset())
    make_trainer(callback).validate(scored, make_loader(), verbose=False)
    call_seeded(lambda: fit(scored, callback))
    call_seeded(lambda: fit(plain))
    torch.testing.assert_close(scored.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_forward_that_writes_to_its_weights_trains_alike():
    class Shrinking(Classifier):
        def forward(self, x):
            self.net[0].weight.data.mul_(0.9)
            return super().forward(x)

    def make_bounded_model():
        model = Shrinking()
        model.table = nn.Embedding(4, 4, max_norm=0.1)
        model.net.register_forward_pre_hook(lambda _, args: args[0] + model.table((args[0][:, 0] > 0).long()))
        return model

    scored, plain = call_seeded(make_bounded_model), call_seeded(make_bounded_model)
    for model, callbacks in ((scored, [make_callback()]), (plain, [])):
        torch.manual_seed(0)
        fit(model, *callbacks)
    torch.testing.assert_close(scored.state_dict(), plain.state_dict(), rtol=0, atol=0)

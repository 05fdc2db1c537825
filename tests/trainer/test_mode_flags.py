"""The passes switch on the dropout of the modules that were in train mode in the steps since the last validation."""

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from tiny_runs import Classifier, fit, make_callback, make_dataset, make_loader, make_mlp, make_trainer
from torch import nn

BOTH = ["net.0.1", "net.1.1"]
HEAD_ONLY = ["net.1.1"]


class Backboned(Classifier):
    """``get_mode(module)`` returns the backbone's mode inside a training step, or ``None`` to leave it."""

    def __init__(self, get_mode=lambda module: None, is_frozen=False):
        super().__init__(nn.Sequential(make_mlp(4), make_mlp()))
        self.get_mode = get_mode
        self.net[0].train(not is_frozen)

    def training_step(self, batch):
        outer_mode = self.net[0].training
        inner_mode = self.get_mode(self)
        self.net[0].train(outer_mode if inner_mode is None else inner_mode)
        loss = super().training_step(batch)
        self.net[0].train(outer_mode)
        return loss


def get_sites(callback):
    return [site.module for site in callback.results["val"].info.sites]


@pytest.mark.parametrize(("is_frozen", "expected"), [(True, BOTH), (False, HEAD_ONLY)])
def test_a_mode_that_holds_only_inside_the_step_counts(is_frozen, expected):
    callback = make_callback()
    fit(Backboned(lambda module: is_frozen, is_frozen), callback)
    assert get_sites(callback) == expected


@pytest.mark.parametrize(
    ("is_frozen", "expected"),
    [(True, [HEAD_ONLY, BOTH, BOTH]), (False, [BOTH, BOTH, HEAD_ONLY])],
    ids=["thaw", "freeze"],
)
def test_a_change_within_an_epoch_reaches_the_next_validation(is_frozen, expected):
    def toggle_backbone(trainer, module, batch, batch_idx):
        if batch_idx == 5:
            module.net[0].train(is_frozen)

    def record_sites(trainer, module):
        sites.append(get_sites(callback))

    sites = []
    callback = make_callback()
    hooks = LambdaCallback(on_train_batch_start=toggle_backbone, on_validation_end=record_sites)
    train = make_loader(make_dataset(18), 2)
    fit(Backboned(is_frozen=is_frozen), callback, hooks, train=train, val_check_interval=3, num_sanity_val_steps=0)
    assert sites == expected


@pytest.mark.parametrize(("is_frozen", "observed_step_count"), [(False, 1), (True, 2)])
def test_few_steps_run_under_a_hook(is_frozen, observed_step_count):
    hook_counts = []
    model = Backboned(lambda _: hook_counts.append(len(nn.modules.module._global_forward_pre_hooks)), is_frozen)
    fit(model, make_callback(), train=make_loader(batch_size=2))
    assert (len(hook_counts), sum(map(bool, hook_counts))) == (11, observed_step_count)


def test_a_reused_callback_keeps_the_flags_for_their_own_model_only():
    callback = make_callback()
    trained = Backboned(lambda module: False)
    fit(trained, callback)
    for model, expected in ((trained, HEAD_ONLY), (Backboned(), BOTH)):
        make_trainer(callback).validate(model, make_loader(), verbose=False)
        assert get_sites(callback) == expected

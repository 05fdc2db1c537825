"""The main checks on CUDA and MPS. Each is skipped where its device is missing."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from tiny_runs import (
    Classifier,
    assert_results_close,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    make_trainer,
    noop_step,
    validate,
)

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
devices = pytest.mark.parametrize("device", [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)])


@devices
@pytest.mark.parametrize("rule", ["bald", "batch_bald", "epig"])
def test_scores_match_the_cpu_s(device, rule):
    settings = {"pool": make_dataset(30, 1), "acquisition": rule}
    results = validate(Classifier(), options={"accelerator": device, "devices": 1}, **settings)
    for name, expected in validate(Classifier(), **settings).items():
        assert_results_close(results[name], expected, 1e-3)
    assert_results_close(estimate(Classifier().to(device)), estimate(make_mlp()), 1e-3)


@devices
def test_weights_and_random_state_are_kept(device):
    def train(*callbacks):
        torch.manual_seed(0)
        fit(model := Classifier(), *callbacks, accelerator=device, devices=1, max_epochs=2)
        return model.state_dict(), torch.get_device_module(device).get_rng_state(), torch.get_rng_state()

    torch.testing.assert_close(train(make_callback(pool=make_dataset())), train(), rtol=0, atol=0)


@cuda
def test_only_the_first_batch_waits_for_the_device():
    def forbid_synchronisation(run, module, outputs, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if batch_idx else "default")

    before = LambdaCallback(on_validation_batch_end=forbid_synchronisation)
    after = LambdaCallback(on_validation_batch_end=lambda *_: torch.cuda.set_sync_debug_mode("default"))
    run = make_trainer(before, callback := make_callback(), after, accelerator="cuda", devices=1)
    try:
        run.validate(Classifier(step=noop_step), make_loader(), verbose=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert callback.results["val"].info.path == "vectorised"  # an error in a fast path would end in the plain one

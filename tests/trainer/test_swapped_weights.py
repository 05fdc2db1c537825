"""The final scoring sees the weights that the user's hooks swap in for validation, and leaves no side effect."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from tiny_runs import Classifier, assert_results_close, call_seeded, estimate, fit, make_callback

STEP_COUNT = {"max_epochs": None, "max_steps": 5}  # one validation, and two further steps


class HalvedWeights(L.Callback):
    """Validates with half of each weight, by writing in place."""

    def __init__(self):
        self.epochs = []

    def on_validation_start(self, trainer, module):
        self.epochs.append(trainer.current_epoch)
        torch.rand(1)
        for weight in module.parameters():
            weight.data.mul_(0.5)

    def on_validation_end(self, trainer, module):
        for weight in module.parameters():
            weight.data.mul_(2)


class SwappingClassifier(Classifier):
    """Validates with other storage for its last weight, and logs when it swaps back."""

    def on_validation_epoch_start(self):
        self.backup = self.net[2].weight.data
        self.net[2].weight.data = 3 * self.backup

    def on_validation_epoch_end(self):
        self.log("mean_loss", sum(self.losses) / len(self.losses))
        self.losses.clear()
        self.net[2].weight.data = self.backup


def test_a_callback_s_swap_is_repeated_without_other_effects():
    def train(*callbacks):
        model = Classifier()
        swap = HalvedWeights()
        starts = []
        counter = LambdaCallback(on_validation_start=lambda *_: starts.append(1))
        fit(model, *callbacks, swap, counter, **STEP_COUNT)
        return model, (model.state_dict(), swap.epochs, starts, torch.get_rng_state())

    callback = make_callback()
    model, state = call_seeded(lambda: train(callback))
    torch.testing.assert_close(state, call_seeded(train)[1], rtol=0, atol=0)
    assert callback.results["val"].info.step == 5
    for weight in model.parameters():
        weight.data.mul_(0.5)
    assert_results_close(callback.results["val"], estimate(model))


def test_the_weights_are_restored_when_the_hook_that_swaps_back_fails():
    plain = SwappingClassifier()
    call_seeded(lambda: fit(plain, **STEP_COUNT))
    model = SwappingClassifier()
    callback = make_callback()
    with pytest.warns(UserWarning, match="could not repeat a validation hook.*ZeroDivisionError"):
        call_seeded(lambda: fit(model, callback, **STEP_COUNT))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    model.net[2].weight.data *= 3
    assert_results_close(callback.results["val"], estimate(model))

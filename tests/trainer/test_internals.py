"""Each private name of Lightning's and torch's that the callback uses."""

import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import CombinedLoader
from tiny_runs import Classifier, fit, make_loader, make_mlp, make_trainer, noop_step

from lightning_mcdu.sampling.internals import is_compiled
from lightning_mcdu.trainer import internals


def test_the_running_loop_s_loaders():
    def record_hook(run, _):
        recorded.append(list(internals.get_loaders_by_name(run, "test" if run.testing else "val").values()))

    recorded = []
    loaders = [make_loader(), make_loader(batch_size=21)]
    recorder = LambdaCallback(on_validation_start=record_hook, on_test_start=record_hook)
    run = fit(Classifier(step=noop_step), recorder, val=loaders)
    run.test(Classifier(step=noop_step), loaders[1], verbose=False)
    run.test(Classifier(step=noop_step), CombinedLoader(loaders), verbose=False)
    assert recorded[:3] == [[(loaders[0], 2), (loaders[1], 1)], [(loaders[0], 3), (loaders[1], 1)], [(loaders[1], 1)]]
    assert [limit for _, limit in recorded[3]] == [float("inf")]


def test_a_batch_is_prepared_as_the_loop_does_it():
    class Hooked(Classifier):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1, batch[1]

    def compare(run, module, batch, *_):
        pairs.append((internals.prepare_batch(run, next(iter(make_loader())), 0), batch))

    pairs = []
    run = make_trainer(LambdaCallback(on_validation_batch_start=compare), precision="64-true")
    run.validate(Hooked(), make_loader(), verbose=False)
    torch.testing.assert_close(*pairs[0])


def test_the_logged_step():
    steps = []
    recorder = LambdaCallback(on_validation_end=lambda run, _: steps.append(internals.get_logged_step(run)))
    for step in (None, lambda module, batch: module.log("step", 7.0, batch_size=1)):
        fit(Classifier(step=step), recorder, num_sanity_val_steps=0)
    assert steps == [2, 7]


def test_compiled_parts_are_recognised():
    in_place, method = Classifier(), Classifier()
    in_place.net.compile(backend="eager")
    method.forward = torch.compile(method.forward, backend="eager")
    assert all(map(is_compiled, [in_place.net, method, torch.compile(make_mlp(), backend="eager")]))
    assert not is_compiled(Classifier())

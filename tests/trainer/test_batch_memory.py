"""A batch with large outputs is scored in parts, and a buffered batch keeps its values."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from tiny_runs import Classifier, assert_results_close, call_seeded, make_dataset, make_loader, make_mlp, validate
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from lightning_mcdu.sampling.policy import POLICIES


def make_segmenter(class_count):
    return call_seeded(lambda: nn.Sequential(nn.Dropout(0.3), nn.Conv2d(2, class_count, 1)))


def make_images(class_count, side):
    return call_seeded(
        lambda: TensorDataset(torch.randn(10, 2, side, side), torch.randint(class_count, (10, side, side)))
    )


@pytest.mark.parametrize("samples_per_part", [1, 2])
def test_the_parts_of_a_batch_get_the_scores_of_the_whole(monkeypatch, samples_per_part):
    loader = make_loader(make_images(3, 4), 5)
    settings = {"id_fn": lambda batch: [f"{image.sum():.4f}" for image in batch[0]]}
    expected = validate(Classifier(make_segmenter(3)), loader, **settings)["val"]
    policy = replace(POLICIES["cpu"], target_tensor_bytes=samples_per_part * 3 * 4 * 4 * 4)
    monkeypatch.setitem(POLICIES, "cpu", policy)
    result = validate(Classifier(make_segmenter(3)), loader, **settings)["val"]
    assert_results_close(result, expected)
    assert result.id == expected.id


def test_large_outputs_of_the_step_are_freed_before_the_model_is_called_again():
    net = make_segmenter(80)
    step_outputs, is_alive = [], []

    def step(module, batch):
        logits = module(batch[0])
        step_outputs.append(weakref.ref(logits.untyped_storage()))
        return cross_entropy(logits, batch[1])

    net[1].register_forward_hook(lambda *_: is_alive.extend(each() is not None for each in step_outputs))
    gc.disable()
    try:
        result = validate(Classifier(net, step), make_loader(make_images(80, 128), 5), num_passes=2)["val"]
    finally:
        gc.enable()
    assert len(result) == 10
    assert is_alive
    assert not any(is_alive)


def test_a_dataloader_may_reuse_its_memory():
    inputs, labels = torch.empty(7, 4), torch.empty(7, 1, dtype=torch.long)

    def collate_in_place(samples):
        sample_inputs, sample_labels = map(torch.stack, zip(*samples, strict=True))
        return inputs.copy_(sample_inputs), labels.copy_(sample_labels[:, None])

    def step(module, batch):
        return cross_entropy(module(batch[0].view(-1, 4)), batch[1].squeeze(1))

    loader = make_loader(make_dataset(28), 7, collate_fn=collate_in_place)
    expected = validate(Classifier(make_mlp()), make_loader(make_dataset(28), 7))["val"]
    results = validate(Classifier(make_mlp(), step), loader, probes={"probe": loader})
    assert_results_close(results["val"], expected)
    assert results["probe"].target.equal(expected.target)

"""``dataset[index]`` is the sample that was scored, however it was loaded."""

import itertools

import numpy as np
import pytest
import torch
from tiny_runs import (
    BucketSampler,
    Classifier,
    SampleDataset,
    Stream,
    assert_results_close,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_mlp,
    noop_step,
    validate,
)
from torch.utils.data import DataLoader, Sampler, Subset, TensorDataset, WeightedRandomSampler, default_collate

X, Y = make_dataset().tensors


def collate_sorted(samples):
    samples.sort(key=lambda sample: float(sample[0][0]))
    return default_collate(samples)


LOADERS = {
    "one by one": lambda: make_loader(batch_size=1),
    "shuffled": lambda: make_loader(SampleDataset(), 5, shuffle=True),
    "workers": lambda: make_loader(SampleDataset(), 5, shuffle=True, num_workers=2),
    "reversed": lambda: make_loader(sampler=range(20, -1, -1)),
    "repeats": lambda: make_loader(sampler=WeightedRandomSampler([1] * 21, 600), batch_size=100),
    "batch sampler": lambda: DataLoader(SampleDataset(), batch_sampler=BucketSampler()),
    "sorting collate": lambda: make_loader(SampleDataset(), collate_fn=collate_sorted),
}


@pytest.mark.parametrize("case", LOADERS)
def test_scores_do_not_depend_on_the_loader(case):
    expected = estimate(make_mlp())
    for result in (validate(Classifier(), LOADERS[case]())["val"], estimate(make_mlp(), LOADERS[case]())):
        assert_results_close(result, expected)
        assert result.queue.tolist() == expected.queue.tolist()
        assert result.id.tolist() == list(range(21))


@pytest.mark.parametrize("data", [X, X.numpy(), TensorDataset(X), list(X.split(4)), lambda: X, Stream(X), iter([X])])
def test_each_kind_of_data(data):
    torch.testing.assert_close(estimate(make_mlp(), data).bald, estimate(make_mlp()).bald)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, y, index: (x, y),
        lambda x, y, index: (x.numpy(), int(y)),
        lambda x, y, index: {"x": x, "y": y, "f": "a"},
    ],
)
def test_a_list_of_samples_is_a_dataset(shape):
    result = estimate(make_mlp(), list(SampleDataset(shape=shape)))
    assert result.info.indexed
    assert_results_close(result, estimate(make_mlp()))


@pytest.mark.parametrize("pool", [list(X), [{"x": x} for x in X], list(X.split(4)), [(x,) for x in X.split(4)]])
def test_the_validation_samples_tell_what_a_list_of_tensors_holds(pool):
    result = validate(Classifier(), pool=pool)["pool"]
    assert result.info.indexed == (len(pool) == len(X))
    torch.testing.assert_close(result.bald, estimate(make_mlp()).bald)


def test_a_list_of_numbers_beside_a_tensor_is_part_of_a_batch():
    result = estimate(make_mlp(), [{"x": X, "rows": list(range(50, 71))}], id_fn=lambda batch: batch["rows"])
    assert result.id.tolist() == list(range(50, 71))


def test_a_list_of_plain_samples_takes_the_validation_collate():
    collate = lambda samples: {"x": torch.tensor([each["x"] for each in samples]), "y": Y[: len(samples)]}  # noqa: E731
    rows = [{"x": x} for x in X.tolist()]
    result = validate(Classifier(step=noop_step), make_loader(rows, collate_fn=collate), pool=rows)["pool"]
    torch.testing.assert_close(result.bald, estimate(make_mlp()).bald)


def test_only_the_pool_needs_ids():
    pool = [{"x": x, "file": f"{index}.png"} for index, x in enumerate(X)]
    data = make_loader(SampleDataset(shape=lambda x, y, index: {"x": x, "y": y}))
    results = validate(Classifier(step=noop_step), data, pool=pool, id_fn=lambda batch: batch.get("file"))
    assert results["pool"].id == tuple(sample["file"] for sample in pool)
    assert results["val"].id.tolist() == list(range(21))


def test_a_sorting_collate_is_noticed_under_augmentation():
    noisy = SampleDataset(shape=lambda x, y, index: (x + 1e-3 * torch.rand(4), y, f"{index}"))
    result = estimate(make_mlp(), make_loader(noisy, collate_fn=collate_sorted), id_fn=lambda batch: batch[2])
    assert result.id == tuple(map(str, range(21)))


@pytest.mark.parametrize("make", [make_dataset, SampleDataset])
def test_nested_subsets(make):
    data = Subset(Subset(make(), torch.arange(20, 0, -2)), [7, 0, -1, 3])
    result = validate(Classifier(), make_loader(data, 3, shuffle=True))["val"]
    assert result.id.tolist() == [6, 20, 2, 14]
    assert_results_close(result, estimate(make_mlp(), TensorDataset(X[result.id], Y[result.id])))


@pytest.mark.parametrize("name", [lambda index: f"={index}.png", lambda index: 100 + index])
def test_id_fn(name):
    data = make_loader(SampleDataset(shape=lambda x, y, index: (x, y, name(index))), shuffle=True)
    result = validate(Classifier(), data, id_fn=lambda batch: batch[2])["val"]
    assert list(result.id) == list(map(name, range(21)))
    assert_results_close(result, estimate(make_mlp()))


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_load_serves_all_passes(shuffle):
    data, pool = SampleDataset(), SampleDataset()
    validate(Classifier(), make_loader(data, shuffle=shuffle), pool=pool)
    assert np.bincount(data.loads).tolist() == [1] * 21
    assert pool.loads == list(range(21))


def test_an_endless_sampler_with_a_limit():
    class Endless(Sampler):
        def __iter__(self):
            for count, index in enumerate(itertools.cycle(range(21))):
                assert count < 1000
                yield index

    assert len(validate(Classifier(), make_loader(sampler=Endless()), {"limit_val_batches": 2})["val"]) == 16


def test_a_stream_is_numbered_on_arrival_and_read_once():
    data = SampleDataset()
    result = validate(Classifier(), make_loader(Stream(data)))["val"]
    assert data.loads == list(range(21))
    assert (result.info.indexed, result.info.num_available) == (False, None)
    assert_results_close(result, estimate(make_mlp()))
    capped = validate(Classifier(), make_loader(Stream(data)), max_samples=11, pool=Stream(data))
    for each in capped.values():
        torch.testing.assert_close(each.bald, result.bald[:11])


def test_max_samples_keeps_its_subset_but_for_the_pool():
    callback, rounds = make_callback(max_samples=7, pool=X, probes={"probe": X}), []
    for epochs in (1, 2):
        fit(
            model := Classifier(),
            callback,
            val=make_loader(batch_size=3 * epochs, shuffle=epochs == 2),
            max_epochs=epochs,
        )
        rounds.append({name: result.index.tolist() for name, result in callback.results.items()})
    assert rounds[0]["val"] == rounds[1]["val"] == rounds[1]["probe"] != list(range(7))
    assert rounds[0]["pool"] != rounds[1]["pool"]
    for result in callback.results.values():
        assert (len(result), result.info.num_available) == (7, 21)
        torch.testing.assert_close(result.bald, estimate(model).bald[result.index])
    assert estimate(model, max_samples=7, seed=1).index.tolist() != rounds[0]["val"]


class TwoInputs(Classifier):
    def forward(self, left, right):
        return self.net(left + 2 * right)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, y, index: ((x * 0, x / 2), y),
        lambda x, y, index: ({"right": x / 2, "left": x * 0}, y),
        lambda x, y, index: {"right": x / 2, "left": x * 0, "target": y, "weight": 1.0, "file": "a"},
    ],
)
def test_several_inputs_reach_their_parameters(shape):
    assert_results_close(
        validate(TwoInputs(step=noop_step), make_loader(SampleDataset(shape=shape)))["val"], estimate(make_mlp())
    )


def test_a_later_batch_that_lost_a_sample_is_left_out():
    data = SampleDataset(shape=lambda x, y, index: None if index == 20 else (x, y))
    skipping = lambda samples: default_collate([each for each in samples if each is not None])  # noqa: E731
    with pytest.warns(UserWarning, match="left out"):
        result = estimate(make_mlp(), make_loader(data, collate_fn=skipping))
    assert_results_close(result, estimate(make_mlp(), Subset(make_dataset(), range(16))))


@pytest.mark.parametrize("sanity_step_count", [0, 2])
@pytest.mark.parametrize("missing_index", [0, 5, 20])
def test_a_collate_may_drop_a_sample_that_is_none(missing_index, sanity_step_count):
    samples = [None if index == missing_index else sample for index, sample in enumerate(make_dataset())]
    loader = make_loader(samples, collate_fn=lambda batch: default_collate(list(filter(None, batch))))
    with pytest.warns(UserWarning, match=f"unreadable samples {missing_index} .*is None"):
        fit(model := Classifier(), callback := make_callback(), val=loader, num_sanity_val_steps=sanity_step_count)
    result = callback.results["val"]
    assert result.index.tolist() == [index for index in range(21) if index != missing_index]
    torch.testing.assert_close(result.bald, estimate(model).bald[result.index])


def test_a_sorting_collate_of_arrays_is_noticed():
    def step(module, batch):
        return torch.nn.functional.cross_entropy(module(torch.as_tensor(batch[0])), torch.as_tensor(batch[1]))

    loader = make_loader(collate_fn=lambda samples: [each.numpy() for each in collate_sorted(samples)])
    assert validate(Classifier(step=step), loader)["val"].target.equal(Y)


def test_a_sorting_collate_is_noticed_when_few_keys_differ():
    samples = [(x, y, index != 4) for index, (x, y) in enumerate(make_dataset())]
    loader = make_loader(samples, 16, collate_fn=lambda batch: default_collate(sorted(batch, key=lambda each: each[2])))
    assert validate(Classifier(), loader)["val"].target.equal(Y)


def test_without_validation_a_training_sample_tells_what_a_list_holds():
    class Multilabel(Classifier):
        def training_step(self, batch):
            return torch.nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    samples = [(x, (x[:3] > 0).float()) for x in X]
    fit(Multilabel(), callback := make_callback(pool=samples), train=make_loader(samples), val=())
    assert callback.results["pool"].index.tolist() == list(range(21))


def test_a_sorting_collate_is_noticed_when_the_first_batch_ties():
    data = make_dataset()
    data.tensors[0][:2, 0] = 0
    fit(model := Classifier(), callback := make_callback(), val=make_loader(data, 2, collate_fn=collate_sorted))
    assert_results_close(callback.results["val"], estimate(model, data))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_collate_that_cannot_mix_all_samples(batch_size):
    data = SampleDataset(6, lambda x, y, index: (x.expand(1 + index // 3, 4), y))
    stack = lambda samples: default_collate(samples)  # noqa: E731
    result = estimate(
        make_mlp(), make_loader(data, batch_size, collate_fn=stack), forward_fn=lambda m, b: m(b[0].mean(1))
    )
    assert_results_close(result, estimate(make_mlp(), make_dataset(6)))

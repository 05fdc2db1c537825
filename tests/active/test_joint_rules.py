"""BatchBALD and EPIG agree with naive implementations, independently of the sharding."""

import itertools
import math
import pickle

import pytest
import torch

from lightning_mcdu.active import Round, batch_bald, epig, find_rule
from lightning_mcdu.metric import MCDropoutUncertainty
from lightning_mcdu.tasks.classification import Multiclass


def make_probs(passes, samples, classes, seed=0, spread=2.0):
    generator = torch.Generator().manual_seed(seed)
    return (spread * torch.randn(passes, samples, classes, generator=generator, dtype=torch.float64)).softmax(-1)


def compute_naive_information(probs, batch):
    """Compute I(labels of the batch; pass) by enumerating every labelling."""
    total = 0.0
    for labels in itertools.product(range(probs.shape[2]), repeat=len(batch)):
        likelihood = probs[:, batch, list(labels)].prod(1)
        total += float(torch.xlogy(likelihood, likelihood).mean() - torch.xlogy(likelihood.mean(), likelihood.mean()))
    return total


def select_naive_batch(probs, count):
    batch = []
    for _ in range(count):
        remaining = [sample for sample in range(probs.shape[1]) if sample not in batch]
        batch.append(max(remaining, key=lambda sample: compute_naive_information(probs, [*batch, sample])))
    return batch


def compute_naive_epig(probs, targets):
    scores = []
    for sample_probs in probs.double().unbind(1):
        total = 0.0
        for target_probs in targets.double().unbind(1):
            for a, b in itertools.product(range(probs.shape[2]), repeat=2):
                if joint := float((sample_probs[:, a] * target_probs[:, b]).mean()):
                    total += joint * math.log(joint / float(sample_probs[:, a].mean() * target_probs[:, b].mean()))
        scores.append(total / targets.shape[1])
    return torch.tensor(scores, dtype=torch.float64)


def pick_positions(name, probs, count, shards=None, targets=None):
    """Return the picked positions of samples with the indices 5, 8, 11, ... Each shard lists one rank's positions."""
    index = 5 + 3 * torch.arange(probs.shape[1])
    metric = MCDropoutUncertainty()
    metric.update(probs, index=index)
    rule, collectors = find_rule(name, Multiclass()), []
    for shard in shards or [torch.arange(len(index))]:
        collector = rule.create_collector(make_probs(len(probs), 4, probs.shape[2], 9) if targets is None else targets)
        for rows in shard.split(7) if len(shard) else ():
            collector.add(index[rows], probs[:, rows])
        collectors.append(pickle.loads(pickle.dumps(collector.finalize())))
    return ((rule.pick(metric.result(), count, Round(0, 0, index), collectors) - 5) // 3).tolist()


@pytest.mark.parametrize(("classes", "count"), [(2, 6), (3, 4), (5, 3)])
@pytest.mark.parametrize("chunk", [1, 2**17], ids=["pruned one by one", "at once"])
def test_batch_bald_matches_a_naive_search(classes, count, chunk, monkeypatch):
    monkeypatch.setattr(batch_bald, "_CHUNK_SIZE", chunk)
    probs = make_probs(12, 25, classes, seed=classes)
    assert pick_positions("batch_bald", probs, count) == select_naive_batch(probs, count)


def test_batch_bald_skips_duplicates():
    probs = make_probs(30, 10, 4, spread=8.0).repeat_interleave(3, 1)
    assert len({position // 3 for position in pick_positions("batch_bald", probs, 3)}) == 3


def test_sampled_configurations_lose_little_information():
    probs = make_probs(20, 60, 3, spread=1.0)
    exact = batch_bald.select_batch(probs, 7, 0, configurations=3**6).tolist()
    sampled = batch_bald.select_batch(probs, 7, 0, configurations=50).tolist()
    assert sampled[:4] == exact[:4]
    assert compute_naive_information(probs, sampled) > 0.99 * compute_naive_information(probs, exact)


def test_batch_bald_restarts_when_the_information_is_exhausted():
    probs = torch.full((4, 40, 4), 0.25)
    probs[:, 30:] = torch.eye(4)[:, None]
    assert batch_bald.select_batch(probs, 2, 0, configurations=2).tolist() == [30, 31]


def test_candidates_stay_within_their_budget(monkeypatch):
    monkeypatch.setattr(batch_bald, "_MAX_STORED_VALUES", 10 * 8 * 3)
    probs, collector = make_probs(8, 500, 3), batch_bald.BatchBaldCollector()
    for rows in torch.arange(500).split(5):
        collector.add(rows, probs[:, rows])
        assert sum(len(chunk.probs) for chunk in collector._chunks) <= 20
    by_bald, picks = sort_by_bald(probs), pick_positions("batch_bald", probs, 15)
    assert set(picks[:10]) == set(by_bald[:10])
    assert picks[10:] == by_bald[10:15]


def sort_by_bald(probs):
    return sorted(range(probs.shape[1]), key=lambda sample: -compute_naive_information(probs, [sample]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("chunk", [1, 50, 2**17])
def test_epig_matches_a_naive_loop(dtype, chunk, monkeypatch):
    monkeypatch.setattr(epig, "_CPU_CHUNK_SIZE", chunk)
    probs, targets = make_probs(8, 9, 3).to(dtype), make_probs(8, 5, 3, seed=1).to(dtype)
    probs[:, 0] = torch.tensor([1.0, 0.0, 0.0])
    with torch.autocast("cpu"):
        scores = epig.compute_epig(probs, targets)
    torch.testing.assert_close(scores, compute_naive_epig(probs, targets), rtol=0, atol=10 * torch.finfo(dtype).eps)


def test_epig_picks_the_highest_and_ignores_non_finite_validation_samples():
    probs, targets = make_probs(8, 20, 3), make_probs(8, 5, 3, seed=1)
    expected = compute_naive_epig(probs, targets[:, 1:]).topk(6).indices.tolist()
    targets[3, 0] = torch.nan
    assert pick_positions("epig", probs, 6, targets=targets) == expected


@pytest.mark.parametrize("targets", [None, torch.zeros(8, 0, 3)])
def test_epig_needs_validation_samples(targets):
    with pytest.raises(ValueError, match="validation"):
        find_rule("epig", Multiclass()).create_collector(targets)


def test_epig_picks_nothing_without_a_finite_validation_sample():
    assert pick_positions("epig", make_probs(8, 5, 3), 2, targets=torch.full((8, 2, 3), torch.nan)) == []


def test_epig_with_merged_classes_is_a_tight_lower_bound(monkeypatch):
    probs, targets = (
        (make_probs(1, samples, 200, seed, 4.0) * make_probs(10, samples, 200, seed + 2, 1.0))
        for seed, samples in enumerate((20, 6))
    )
    probs, targets = probs / probs.sum(2, keepdim=True), targets / targets.sum(2, keepdim=True)
    function, widths = epig.compute_epig, []
    monkeypatch.setattr(
        epig,
        "compute_epig",
        lambda *arguments: widths.extend(tensor.shape[2] for tensor in arguments) or function(*arguments),
    )
    collector = epig.EpigCollector(targets)
    collector.add(torch.arange(20), probs)
    ratio = epig.EpigCollector.merge([collector], torch.arange(20)) / function(probs, targets)
    assert widths == [32, 32]
    assert 0.9 < ratio.min() <= ratio.max() <= 1


def test_epig_rejects_a_different_class_count():
    with pytest.raises(ValueError, match="same passes and classes"):
        pick_positions("epig", make_probs(8, 5, 3), 2, targets=make_probs(8, 5, 4))


@pytest.mark.parametrize("name", ["batch_bald", "epig"])
class TestCollectors:
    @pytest.mark.parametrize("capacity", [15, 1000])
    def test_picks_do_not_depend_on_the_split(self, name, capacity, monkeypatch):
        monkeypatch.setattr(batch_bald, "_MAX_STORED_VALUES", capacity * 10 * 6)
        probs = make_probs(10, 90, 6).float()
        order = torch.randperm(90, generator=torch.Generator().manual_seed(0))
        shards = [order[:0], order[:61], order[55:].repeat(2)]
        assert pick_positions(name, probs, 12, shards) == pick_positions(name, probs, 12)

    def test_non_finite_samples_are_never_picked(self, name):
        probs = make_probs(6, 8, 3)
        probs[2, [0, 4]] = torch.nan
        assert sorted(pick_positions(name, probs, 100)) == [1, 2, 3, 5, 6, 7]

    def test_no_picks_without_valid_samples(self, name):
        assert pick_positions(name, make_probs(6, 8, 3), 0) == []
        assert pick_positions(name, make_probs(6, 0, 3), 4) == []
        assert pick_positions(name, torch.full((6, 8, 3), torch.nan), 4) == []

    @pytest.mark.parametrize("passes", [1, 5])
    def test_identical_passes_still_give_distinct_picks(self, name, passes):
        assert sorted(pick_positions(name, make_probs(1, 20, 4).expand(passes, -1, -1), 20)) == list(range(20))

    def test_add_does_not_synchronize_the_device(self, name, monkeypatch):
        """A tensor on the meta device has none, so any operation that would synchronize a GPU raises."""
        monkeypatch.setattr(batch_bald, "_MAX_STORED_VALUES", 100)
        collector = find_rule(name, Multiclass()).create_collector(make_probs(6, 4, 3))
        if name == "epig":
            collector._targets = collector._targets.to("meta")
            monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: torch.no_grad())
        for _ in range(3):
            collector.add(torch.arange(8, device="meta"), torch.empty(6, 8, 3, device="meta"))

"""The coverage rule selects diverse and uncertain samples, independently of the sharding."""

import pickle

import pytest
import torch

from lightning_mcdu.active import Round, coverage, embeddings, find_rule
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.metric import MCDropoutUncertainty
from lightning_mcdu.tasks.classification import Multiclass

RULE = find_rule("coverage", Multiclass())


def make_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_clusters(sizes, spread=0.3, width=24):
    """Return points around random centres, and the cluster of each."""
    cluster = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return make_normal(len(sizes), width, seed=1)[cluster] + spread * make_normal(len(cluster), width), cluster


def fill_collectors(points, index, labelled, shards):
    collectors = []
    for rank, shard in enumerate(shards):
        collector = RULE.create_collector(None)
        for rows in shard.split(37 + rank):
            collector.add(index[rows], None, points[rows])
        if labelled is not None:
            local_rows = torch.arange(len(labelled))[rank :: len(shards)]
            collector.add_labelled(labelled[local_rows], local_rows)
        collectors.append(pickle.loads(pickle.dumps(collector.finalize())))
    return collectors


def make_result(index, margin):
    metric = MCDropoutUncertainty(head="probs")
    margin = torch.as_tensor(margin).expand(len(index))
    metric.update(torch.stack([1 + margin, 1 - margin], 1).expand(2, -1, -1) / 2, index=index)
    return metric.result()


def pick_positions(points, count, labelled=None, margin=0.0, shards=None, seed=0):
    """Return the picked positions of samples with the indices 5, 8, 11, ... Each shard lists one rank's positions."""
    index = 5 + 3 * torch.arange(len(points))
    collectors = fill_collectors(points, index, labelled, shards or [torch.arange(len(points))])
    return (RULE.pick(make_result(index, margin), count, Round(seed, 0, index), collectors) - 5) // 3


@pytest.fixture
def small_subsets(monkeypatch):
    """Make pools of a few hundred samples use the code path for pools of a million."""
    monkeypatch.setattr(coverage, "_SUBSET_SIZE", 128)
    monkeypatch.setattr(coverage, "_PICKS_PER_SUBSET", 16)
    monkeypatch.setattr(embeddings, "_MAX_VALUES", 2**13)
    monkeypatch.setattr(embeddings, "_MIN_WIDTH", 16)
    monkeypatch.setattr(embeddings, "_BLOCK_VALUES", 2**10)


@pytest.mark.parametrize("seed", range(3))
def test_the_lazy_search_matches_a_naive_one(seed, monkeypatch):
    monkeypatch.setattr(coverage, "_CHUNK_SIZE", 2)
    points = torch.nn.functional.normalize(make_normal(45, 8, seed=seed).double())
    pool, labelled, weight = points[:40], list(points[40:]), make_normal(40, seed=9).abs().double()

    def compute_coverage(centres):
        return float(weight @ (coverage._SHARPNESS * (pool @ torch.stack(centres).T - 1)).exp().amax(1))

    expected = []
    for _ in range(10):
        expected.append(max(range(40), key=lambda new: compute_coverage([*labelled, *pool[expected], pool[new]])))
    nearest = (pool @ points[40:].T).amax(1)
    assert coverage.select_greedily(pool, pool, weight, nearest, 10)[0].tolist() == expected


def test_without_labels_each_cluster_gets_a_pick_regardless_of_margin():
    points, cluster = make_clusters([60, 50, 40, 30, 20, 20])
    assert sorted(cluster[pick_positions(points, 6, margin=(cluster < 3).float())].tolist()) == list(range(6))


def test_labelled_clusters_are_skipped():
    points, cluster = make_clusters([60, 60, 60, 30, 30])
    assert sorted(cluster[pick_positions(points, 2, labelled=points[:180:6])].tolist()) == [3, 4]


def test_a_rare_uncertain_cluster_precedes_large_certain_ones(small_subsets):
    points, cluster = make_clusters([500, 500, 4])
    picks = pick_positions(points, 1, labelled=make_normal(1, 24, seed=5), margin=(cluster < 2) * 0.999)
    assert cluster[picks].tolist() == [2]


@pytest.mark.parametrize("spread", [0.0, 0.01])
def test_near_duplicates_are_picked_last(small_subsets, spread):
    points, cluster = make_clusters([400, 200, *[3] * 30], spread)
    picks = pick_positions(points, 40)
    assert len(cluster[picks[:32]].unique()) == 32
    assert len(picks.unique()) == 40


def test_picks_are_invariant_to_offset_and_scale():
    points, _ = make_clusters([30] * 5)
    assert torch.equal(pick_positions(points, 5), pick_positions(1e-3 * (points + 20), 5))


def test_outliers_with_a_large_norm_do_not_hide_the_clusters():
    points, cluster = make_clusters([40, 40, 40, 40, 3])
    points[-3:] *= 1e6
    assert sorted(cluster[pick_positions(points, 4)].tolist()) == [0, 1, 2, 3]


@pytest.mark.parametrize("width", [7, 100, 2049])
def test_picks_depend_on_the_seed_and_not_on_the_sharding(small_subsets, width):
    points, labelled, margin = (
        make_normal(400, width),
        make_normal(9, width, seed=2),
        make_normal(400, seed=3).sigmoid(),
    )
    order = make_normal(400, seed=4).argsort()
    expected = pick_positions(points, 40, labelled, margin)
    assert torch.equal(pick_positions(points, 40, labelled, margin, [order[:0], order[:390], order[385:]]), expected)
    assert torch.equal(pick_positions(points, 40, labelled, margin, list(order.chunk(8))), expected)
    assert not torch.equal(pick_positions(points, 40, labelled, margin, seed=1), expected)


def test_renumbered_streams_give_the_same_picks():
    points, index = make_normal(60, 8), torch.arange(60)
    collectors = fill_collectors(points, index % 30, None, [index[:30], index[30:]])
    collectors[1].renumber(lambda local_rows: local_rows + 30)
    picks = RULE.pick(make_result(index, 0.0), 5, Round(0, 0, index), collectors)
    assert torch.equal(picks, pick_positions(points, 5))


def test_non_finite_embeddings_are_picked_last():
    points, labelled = make_normal(12, 8), make_normal(3, 8, seed=1)
    points[2, 0], points[7, 3], labelled[0] = torch.nan, torch.inf, torch.nan
    picks = pick_positions(points, 99, labelled).tolist()
    assert sorted(picks) == list(range(12))
    assert set(picks[-2:]) == {2, 7}


@pytest.mark.parametrize(
    "points", [torch.zeros(9, 4), torch.ones(1, 4), torch.full((5, 2), torch.nan), make_normal(9, 1)]
)
def test_degenerate_embeddings_still_give_distinct_picks(points):
    assert sorted(pick_positions(points, 9).tolist()) == list(range(len(points)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.uint8])
def test_picks_are_invariant_to_dtype_and_autocast(dtype):
    points = (make_normal(50, 8).abs() * 20).round()
    expected = pick_positions(points, 8)
    with torch.autocast("cpu"):
        assert torch.equal(pick_positions(points.to(dtype), 8), expected)


def test_picks_are_invariant_to_the_default_dtype():
    points = make_normal(50, 8)
    expected = pick_positions(points, 8)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(pick_positions(points, 8), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_embeddings_of_another_width_are_rejected():
    with pytest.raises(MCDropoutError, match="8 features and then 6"):
        pick_positions(make_normal(20, 8), 2, labelled=make_normal(3, 6))


def test_the_sketch_bounds_memory_and_preserves_cosines(monkeypatch):
    monkeypatch.setattr(embeddings, "_MAX_VALUES", 2**15)
    points, store = make_clusters([50] * 8, 1.0, 2048)[0].relu(), embeddings.EmbeddingStore()
    for rows in torch.arange(400).split(50):
        store.add(rows, points[rows])
    store = embeddings.EmbeddingStore.merge([store])
    assert sum(block.untyped_storage().nbytes() for block in store._blocks) == 400 * 512
    sketched, exact = (
        torch.nn.functional.normalize(x - x.mean(0)) for x in (store.select(torch.arange(400), 128), points)
    )
    assert (sketched @ sketched.T - exact @ exact.T).square().mean().sqrt() < 1.1 * 128**-0.5


def test_the_store_copies_its_input():
    points, store = make_normal(4, 3), embeddings.EmbeddingStore()
    store.add(torch.arange(4), points)
    expected = points.abs()
    points.zero_()
    assert torch.equal(embeddings.EmbeddingStore.merge([store]).select(torch.arange(4), 3).abs(), expected)


def test_near_duplicates_that_dominate_the_pool_get_one_pick():
    points, cluster = make_clusters([600, *[1] * 12], 0.01)
    assert len(cluster[pick_positions(points, 13)].unique()) == 13

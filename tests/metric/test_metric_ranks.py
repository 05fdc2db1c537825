"""The metric on two real gloo ranks."""

import datetime
import pickle

import pytest
import torch
from naive_scores import assert_results_close, compute_result, make_inputs
from torch.utils.data import DistributedSampler

from lightning_mcdu import MCDropoutUncertainty

_SHARDS = {
    "uneven": ([0, 2, 4, 5, 7], [6, 1, 3, *range(8, 25)]),
    "first empty": ([], list(range(25))),
    "second empty": (list(range(25)), []),
    "padded": [list(DistributedSampler(range(25), 2, rank)) for rank in range(2)],
    "not sharded": (list(range(25)), list(range(25))),
}
_SAMPLE_IDS = [f"sample {sample_index}" for sample_index in range(25)]


def _iterate_cases():
    regression = ("regression", torch.randn(5, 25, generator=torch.manual_seed(0)), torch.randn(25))
    for task, preds, target in (make_inputs("multiclass", 25), make_inputs("2d", 25), regression):
        for name, shards in _SHARDS.items():
            yield task, preds, target, torch.rand(25, 3, 4, 5), name, shards


def _feed_samples(method, preds, target, images, index):
    names = [_SAMPLE_IDS[sample_index] for sample_index in index]
    method(preds[:, index], target[index], index, ids=names, images=images[index], previews=names)


def _run_rank(rank, directory):
    timeout = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", timeout, world_size=2, rank=rank)
    outcomes = []
    for task, preds, target, images, _, shards in _iterate_cases():
        index = torch.tensor(shards[rank])
        metric = MCDropoutUncertainty(task, "logits") if len(index) else MCDropoutUncertainty(ignore_index=0)
        if len(index):
            _feed_samples(metric.update, preds, target, images, index[:2])
            _feed_samples(metric, preds, target, images, index[2:])
        computed = {key: float(value) for key, value in metric.compute().items()}
        outcomes.append((computed, metric.result(), metric.result(), metric.get_previews(torch.tensor([24, 0]))))

    task, logits, target = make_inputs("2d")
    metric, shard = MCDropoutUncertainty(task, "logits", dist_sync_on_step=True), slice(4 * rank, 4 * rank + 4)
    on_step = metric(logits[:, shard], target[shard], rank * 2**40 + torch.arange(4))
    outcomes.append(({key: float(value) for key, value in on_step.items()}, metric.result(renumber=True)))
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
    torch.distributed.destroy_process_group()


def test_two_ranks_agree_with_one_process(tmp_path):
    torch.multiprocessing.start_processes(_run_rank, (tmp_path,), nprocs=2, start_method="forkserver")
    first, second = (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2))
    assert first == second
    for (task, preds, target, images, name, _), outcome in zip(_iterate_cases(), first[:-1], strict=True):
        computed, result, repeated, previews = outcome
        assert result == repeated
        assert computed == pytest.approx(result.summary)
        assert previews == {24: "sample 24", 0: "sample 0"}
        single_process = MCDropoutUncertainty(task, "logits")
        _feed_samples(single_process.update, preds, target, images, torch.arange(25))
        expected = single_process.result()
        assert (result.info, result.id, result.previews) == (expected.info, expected.id, expected.previews)
        assert result.summary == pytest.approx(expected.summary, abs=1e-6), (task, name)
        torch.testing.assert_close(
            (result.tables, result.gallery), (expected.tables, expected.gallery), atol=1e-5, rtol=0
        )

    (task, logits, target), (on_step, renumbered) = make_inputs("2d"), first[-1]
    assert_results_close(renumbered, compute_result(logits, target, task))
    assert on_step == pytest.approx(renumbered.summary)

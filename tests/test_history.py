"""A set's exports, read back as `[validations, samples]`."""

import io
import math
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import MCDropoutError, MCDropoutUncertainty, MCDropoutUncertaintyCallback, load_history, load_result

V1 = Path(__file__).parent / "fixtures" / "v1" / "export"
NAN = torch.nan


def save_export(directory, step, index=None, ids=None, info=None, **columns):
    """Write an export with the given values in the named ``columns``, and return its location."""
    size = len(next(iter(columns.values())))
    metric = MCDropoutUncertainty(head="logits")
    metric.update(torch.zeros(2, size, 3), torch.zeros(size, dtype=torch.long))
    result, index = metric.result(), torch.tensor(index or range(size))
    columns = {**result.columns, "index": index, **{name: torch.as_tensor(values) for name, values in columns.items()}}
    info = replace(result.info, **{"indexed": True} | (info or {}))
    result = replace(result, info=info, columns=columns, id=ids or index, queue=index[:1], picks=index[:1])
    return result.save(f"{directory}/epoch={step // 10}-step={step}")


def assert_values_close(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected), equal_nan=True)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "URL"])
def test_validations_are_sorted_and_a_resumed_run_supersedes_repeated_steps(tmp_path, remote):
    root = f"memory://{tmp_path.name}" if remote else tmp_path
    for version, steps in {2: (100, 9, 20), 10: (100, 110)}.items():
        for step in steps:
            save_export(f"{root}/version_{version}/val", step, bald=[step + 0.0, version])
    for repeat in range(11):
        save_export(f"{root}/version_2/val", 20, bald=[20.0, repeat])
    for unfinished in (".partial-1/meta.json", "epoch=50-step=500/scores.npz", "notes.txt"):
        with fsspec.open(f"{root}/version_10/val/{unfinished}", "w"):
            pass
    for directory in (f"{root}/version_*/val/", [f"{root}/version_2/val", f"{root}/version_10/val"]):
        history = load_history(directory)
        assert (history.steps.tolist(), history.epochs.tolist()) == ([9, 20, 100, 110], [0, 2, 10, 11])
        assert_values_close(history.bald, [[9.0, 2], [20, 10], [100, 10], [110, 10]])
        assert load_result(history.folders[1]).bald.equal(history.bald[1])


def test_columns_are_read_lazily_and_cached(tmp_path, monkeypatch):
    for step in (1, 2):
        save_export(tmp_path / "val [a]", step, bald=[0.1, 0.2])
    read, original = [], np.lib.npyio.NpzFile.__getitem__
    monkeypatch.setattr(np.lib.npyio.NpzFile, "__getitem__", lambda file, key: read.append(key) or original(file, key))
    history = load_history(tmp_path / "val [a]")
    assert history.bald is history.bald
    assert read == ["index", "index", "bald", "bald"]
    assert history.pred.dtype == torch.long
    assert pickle.loads(pickle.dumps(history)).margin.shape == (2, 2)
    assert not hasattr(history, "picks")
    assert not hasattr(history, "balt")


def test_samples_missing_from_a_validation_are_nan(tmp_path):
    save_export(tmp_path, 1, [2, 5], ("b", "e"), {"num_available": 2}, bald=[0.2, 0.5], pred=[1, 2])
    save_export(tmp_path, 2, [1, 5, 7], ("a", "e", "g"), {"num_available": 3}, bald=[0.1, 0.6, 0.7])
    history = load_history(tmp_path)
    assert (history.index.tolist(), history.id) == ([1, 2, 5, 7], ("a", "b", "e", "g"))
    assert_values_close(history.bald, [[NAN, 0.2, 0.5, NAN], [0.1, NAN, 0.6, 0.7]])
    assert_values_close(history.pred[0], [NAN, 1, 2, NAN])


def test_rows_raises_for_an_unscored_sample(tmp_path):
    result = load_result(save_export(tmp_path, 1, [2, 5, 9], bald=[0.2, 0.5, 0.9]))
    for scored in (result, load_history(tmp_path)):
        assert scored.rows(torch.tensor([9, 2])).tolist() == [2, 0]
        for absent in (0, 3, 10):
            with pytest.raises(MCDropoutError, match=f"index {absent} was not scored"):
                scored.rows(torch.tensor([5, absent]))


def test_a_shuffled_stream_is_matched_by_id(tmp_path):
    save_export(tmp_path, 1, None, ("a", "gone", "b"), {"indexed": False}, bald=[0.1, 0.9, 0.2])
    save_export(tmp_path, 2, None, ("b", "new", "a"), {"indexed": False}, bald=[0.4, 0.5, 0.3])
    history = load_history(tmp_path)
    assert history.id == ("b", "new", "a")
    assert_values_close(history.bald, [[0.2, NAN, 0.1], [0.4, 0.5, 0.3]])
    save_export(tmp_path, 3, None, ("a", "a"), {"indexed": False}, bald=[0.1, 0.2])
    with pytest.raises(MCDropoutError, match="ids are not unique"):
        load_history(tmp_path)


def test_formats_1_and_2_mix(tmp_path):
    shutil.copytree(V1, tmp_path / "from an older run")
    old = load_result(V1)
    with pytest.raises(MCDropoutError, match="no `target_prob`"):
        load_history(tmp_path).suspects()
    save_export(tmp_path, 5, target_prob=torch.linspace(1, 0, 12))
    history = load_history(tmp_path)
    assert history.steps.tolist() == [1, 5]
    assert history.bald[0].equal(old.bald)
    assert history.target_prob[0].isnan().all()
    assert history.suspects().tolist() == list(range(11, -1, -1))


def test_suspects_rank_the_mean_logarithm_for_the_latest_label(tmp_path):
    index = [10, 11, 12, 13, 14]
    save_export(tmp_path, 1, index, target_prob=[0.3, 0.001, NAN, 0.0001, 0.0], target=[0, 0, -100, 1, 0])
    save_export(tmp_path, 2, index[:4], target_prob=[0.3, 0.999, NAN, 0.9], target=[0, 0, -100, 2])
    history = load_history(tmp_path)
    assert history.suspects().tolist() == [14, 11, 10, 13]
    assert history.suspects(2).tolist() == [14, 11]
    assert history.target_prob[0, 4] == 0


def test_trends_separate_always_uncertain_from_newly_uncertain(tmp_path):
    for step, drift in enumerate([0.4, 0.3, 0.1, 0.0]):
        entropy = torch.full((40,), 0.1 + drift)
        entropy[[5, 6]] += torch.tensor([0.7, 0.8])
        entropy[[1, 2] if step < 2 else [8, 9]] += torch.tensor([0.6, 0.5])
        entropy[39] = NAN if step < 2 else 0
        save_export(tmp_path, step, list(range(100, 140)), predictive_entropy=entropy)
    history = load_history(tmp_path)
    assert [values.tolist() for values in history.trends()] == [[106, 105], [108, 109], [101, 102]]
    assert [values.tolist() for values in history.trends(above=0.9)] == [[106], [], [101, 102, 105]]
    figure = history.plot()
    points = {line.get_label(): line.get_xydata() for line in figure.axes[0].lines}
    np.testing.assert_allclose(points["became uncertain (2)"], [[0.45, 0.75], [0.45, 0.65]], rtol=1e-5)
    assert len(points["others (33)"]) == 33
    figure.savefig(io.BytesIO())


def test_a_score_that_fell_has_not_become_uncertain(tmp_path):
    save_export(tmp_path, 1, bald=[0.9, 0.8, 0.1, 0.1])
    save_export(tmp_path, 2, bald=[0.2, 0.7, 0.1, 0.1])
    assert [values.tolist() for values in load_history(tmp_path).trends("bald", share=0.25)] == [[1], [], [0]]


def test_invalid_history_raises_with_the_cause(tmp_path):
    export = save_export(tmp_path / "val", 1, info={"name": "val"}, bald=[0.1])
    save_export(tmp_path / "pool", 1, info={"name": "pool"}, bald=[0.1])
    for directory in (tmp_path, tmp_path / "absent", export):
        with pytest.raises(FileNotFoundError, match="one dataset's directory"):
            load_history(directory)
    with pytest.raises(MCDropoutError, match="differ in their name"):
        load_history(tmp_path / "*")
    with pytest.raises(MCDropoutError, match="at least two validations"):
        load_history(tmp_path / "val").trends()
    Path(export).rename(tmp_path / "val" / "mine")
    with pytest.raises(MCDropoutError, match="step is unknown"):
        load_history(tmp_path / "val")


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.2), nn.Linear(16, 3))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def test_a_resumed_training_finds_its_flipped_labels(tmp_path):
    torch.manual_seed(0)
    labels, flipped = torch.arange(90) % 3, [4, 41, 60]
    inputs = 3 * torch.eye(3)[labels] + 0.3 * torch.randn(90, 3)
    labels[flipped] = (labels[flipped] + 1) % 3
    data, checkpoint = TensorDataset(inputs, labels), None
    for epochs in (2, 4):
        callback = MCDropoutUncertaintyCallback(num_passes=4, probes={"train": data})
        trainer_options = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = L.Trainer(
            max_epochs=epochs, callbacks=[callback], logger=L.pytorch.loggers.CSVLogger(tmp_path), **trainer_options
        )
        trainer.fit(Module(), DataLoader(data, 30, shuffle=True), DataLoader(data, 90), ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
    history = load_history(tmp_path / "lightning_logs/version_*/mcdu/train")
    assert history.steps.tolist() == [3, 6, 9, 12]
    assert history.target_prob[-1].equal(callback.results["train"].target_prob)
    assert sorted(history.suspects(3).tolist()) == flipped


def test_suspects_are_not_filled_by_a_rare_class(tmp_path):
    """The probabilities are the exact posterior of two overlapping classes, of which one has 4% of the samples."""
    torch.manual_seed(0)
    is_rare = torch.arange(2000) % 25 == 0
    features = torch.randn(2000) + 2 * is_rare
    rare_prob = (2 * features - 2 + math.log(0.04 / 0.96)).sigmoid()
    flipped = [1, 2, 3, 4]
    labels = is_rare.long()
    labels[flipped] = 1
    target_prob = rare_prob.where(labels == 1, 1 - rare_prob)
    save_export(tmp_path, 1, target_prob=target_prob, target=labels)
    suspects = load_history(tmp_path).suspects(40)
    assert is_rare[target_prob.argsort()[:40]].sum() > 30
    assert is_rare[suspects].sum() <= 15
    assert set(flipped) <= set(suspects.tolist())


def test_suspects_rank_a_regression_by_its_mean_error_for_the_latest_target(tmp_path):
    info = {"task": "regression"}
    save_export(tmp_path, 1, None, None, info, error=[9.0, 1.0, NAN, 0.5], target=[9.0, 1.0, NAN, 2.0])
    save_export(tmp_path, 2, None, None, info, error=[0.1, 0.2, NAN, 0.4], target=[0.0, 1.0, NAN, 2.0])
    assert load_history(tmp_path).suspects().tolist() == [1, 3, 0]

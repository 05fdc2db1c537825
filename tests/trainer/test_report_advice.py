"""The advice and the lists of samples in the reports of a real validation."""

import re

import pytest
import torch
from tiny_runs import Classifier, make_dataset, make_loader, validate
from torch.utils.data import TensorDataset

from lightning_mcdu.reporting.advice import read_shift_tests


def test_a_probe_s_report_compares_its_scores_and_shows_the_texts_of_its_lists():
    far = 5 * make_dataset(40, 2).tensors[0] + 30 * torch.eye(4)[0]

    def get_previews(batch):
        return [f"text {value:.3f}" for value in batch[0][:, 1].tolist()]

    loader = make_loader(make_dataset(120, 1), 40)
    probe = validate(Classifier(), loader, probes={"far": TensorDataset(far)}, preview_fn=get_previews)["far"]
    names, aurocs, _ = read_shift_tests(probe)
    keys = {"novelty": "novelty_auroc", "bald": "ood_auroc", "dropout_off_entropy": "dropout_off_ood_auroc"}
    for name, key in keys.items():
        assert aurocs[names.index(name)] == pytest.approx(probe.summary[key], abs=1e-6)
    assert re.search(rf"Find shift.*?novelty +{probe.summary['novelty_auroc']:.4f}", probe.report(), re.DOTALL)

    most_novel = probe.report().split("Most novel")[1].split("\n\n")[0]
    assert re.findall(r"text \S+", most_novel) == get_previews([far[probe.novelty.topk(10).indices]])

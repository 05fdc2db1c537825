import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scored_sets import RESULT_KINDS, add_run_info, make_result, make_special_text_result, replace_info, score_passes

from lightning_mcdu.record import Site


def get_report_text(result):
    return " ".join(result.report().split())


def get_table_rows(result, title):
    """Return the cells of the table in the report section that starts with ``title``."""
    (section,) = (part for part in result.report().split("\n\n") if part.startswith(title))
    return [line.split() for line in re.split(r"\n  -[- ]*\n", section)[1].splitlines()]


def test_report_lists_the_settings():
    result = add_run_info(
        make_result(temperature=2.5),
        blocked=(Site("aux", "bernoulli"),),
        watched="the input of `mse_loss`",
        layers="all of them",
    )
    text = get_report_text(result)
    for phrase in (
        "report: val, epoch 2, step 300",
        "Samples 40 used of 1,000",
        "multiclass, 4 classes",
        "Passes 5",
        "Seed 77",
        "T = 2.5",
        "detected as logits; a pass gives softmax(z / T)",
        "Layers all of them",
        "1 site fired: 1 x dropout, rate 0.25, in module net.1",
        "Blocked 1 site stayed off",
        "bernoulli, in module aux",
        "Path loop: one forward call",
        "Masks per sample",
        "Scored the input of `mse_loss`",
        "Entropies are in nats",
        "BALD = H[tot] - H[alea]",
        "Time: 1.50 s",
    ):
        assert phrase in text
    assert "given as logits" in get_report_text(make_result())
    assert "None" not in get_report_text(make_result())


def test_report_shows_the_scores_of_the_result():
    result = make_result()
    names = ("confidence", "predictive_entropy", "expected_entropy", "bald", "top_variance")
    samples = get_table_rows(result, "Per-sample scores (20 of 40, evenly spaced; the other 20 are in")
    assert (len(samples), samples[0][0], samples[-1][0]) == (20, "0", "117")
    for cells in samples:
        row = int(cells[0]) // 3
        scores = [f"{result.columns[name][row]:.4f}" for name in names]
        assert cells[1:] == [f"{result.pred[row]}", f"{result.target[row]}", *scores, f"{result.flip_rate[row]:.1%}"]

    counts, edges = np.histogram(result.bald.double(), 10)
    bins = get_table_rows(result, "Histogram of BALD")
    assert [(cells[0], int(cells[2])) for cells in bins] == list(zip(map("{:.4f}".format, edges), counts, strict=False))
    assert bins[counts.argmax()][3] == "#" * 50

    top = result.bald.topk(10)
    expected = [(3 * int(row), f"{bald:.4f}") for bald, row in zip(*top, strict=True)]
    assert [(int(cells[1]), cells[-1]) for cells in get_table_rows(result, "Queue")] == expected

    text, is_correct = get_report_text(result), result.pred == result.target
    for name, mask in (("correct", is_correct), ("incorrect", ~is_correct)):
        assert f" {name} n = {mask.sum()} mean H[tot] = {result.predictive_entropy[mask].mean():.4f}" in text
    assert f"accuracy {is_correct.float().mean():.2%} ({is_correct.sum()} of 40)" in text
    assert "Means: H[tot] = {:.4f} H[alea] = {:.4f} BALD = {:.4f}".format(*map(result.summary.get, names[1:4])) in text
    assert f"Range of BALD: {result.bald.min():.4f} to {result.bald.max():.4f}" in text
    for name in ("error_auroc", "aurc", "ece", "nll", "brier"):
        assert f"{name} {result.summary[name]:.4f}" in text
    mask = result.target == 2
    assert get_table_rows(result, "By target class")[2][:3] == [
        "2",
        f"{mask.sum()}",
        f"{is_correct[mask].float().mean():.1%}",
    ]


def test_report_length_is_bounded_and_omissions_are_stated():
    names = [f"{number} {'long ' * 50}" for number in range(300)]
    result = score_passes(
        torch.randn(2, 2000, 300), torch.arange(2000) % 300, top_k=500, num_picks=900, class_names=names
    )
    sites = [Site(f"block.{number}.drop", "dropout", 0.1) for number in range(200)]
    sites += [Site("x" * length, "dropout", length / 1000) for length in range(1, 200)]
    result = replace(add_run_info(result, sites=tuple(sites)), id=("path/" * 500,) * 2000)
    lines = result.report().splitlines()
    assert len(lines) < 180
    assert max(map(len, lines)) <= 100
    for omission in ("other 1,980", "other 480", "other 880", "20 least accurate of 300", "and 190 more"):
        assert omission in get_report_text(result)
    assert "200 x dropout, rate 0.1, in module block.*.drop" in get_report_text(result)


@pytest.mark.parametrize(
    ("wrong", "verdict"),
    [
        (slice(0, 20), "is MORE uncertain on its mistakes, as it should be. Diagnostics"),
        (slice(80, 100), "is NOT more uncertain"),
        (slice(0, 90, 3), "No evidence that the model is more uncertain"),
        (slice(0, 86, 2), "only SLIGHTLY more uncertain"),
        (slice(0, 2), "With only 2 incorrect, this may be chance"),
        (slice(0, 0), "no mistakes to compare"),
        (slice(0, 100), "no correct predictions to compare"),
    ],
)
def test_verdict_on_entropy(wrong, verdict):
    target = torch.ones(100, dtype=torch.long)
    target[wrong] = 0
    assert verdict in get_report_text(score_passes(torch.linspace(0.1, 5, 100)[None], target))


RISING = torch.linspace(0.1, 2, 100)


@pytest.mark.parametrize(
    ("deviation", "error", "verdict"),
    [
        (RISING, RISING, "Errors are LARGER"),
        (RISING, RISING.flip(0), "Errors are NOT larger"),
        (RISING, RISING + 10, "only SLIGHTLY larger"),
        (RISING, RISING * 3, "too narrow"),
        (RISING, RISING / 3, "too wide"),
        (torch.ones(100), RISING, "all samples have the same variance"),
        (RISING[:3], RISING[:3], "too few errors"),
    ],
)
def test_verdict_on_variance(deviation, error, verdict):
    assert verdict in get_report_text(
        score_passes((torch.zeros(1, len(error)), deviation.square()[None]), error, "regression")
    )


@pytest.mark.parametrize(("scale", "shown"), [(1e-6, "1.23e-06"), (1, "1.2346"), (1e5, "123456.0")])
def test_values_stay_readable_at_any_scale(scale, shown):
    assert (
        get_table_rows(score_passes(torch.full((2, 1), 1.23456 * scale), task="regression"), "Per-sample")[0][1]
        == shown
    )


EXPECTED = {  # what a report must say, and must not
    "multiclass": (["counts labelled samples", "By target class"], ["WARNING"]),
    "binary": (["binary, 2 classes"], []),
    "multilabel": (["4 labels", "counts labelled labels", "of 160)", "By label"], []),
    "segmentation": (["mean over its pixels", "counts labelled pixels", "of 1,200)"], []),
    "tokens": (["mean over its tokens", "of 280)"], []),
    "regression": (["var[alea] =", "rmse", "95% interval", "by epistemic variance"], ["BALD", "Temperature"]),
    "vector_regression": (["mean over its values", "var[epi] ="], ["var[alea] ="]),
    "unlabelled": (["Queue"], ["cross-tab", "target", "Diagnostics"]),
    "partly_labelled": (["of 20)"], ["-100"]),
    "one_sample": (["Per-sample scores (all 1)", "all samples score alike"], []),
    "empty": (["0 used", "no samples"], ["Queue", "Histogram", "Means"]),
    "adaptive": (["adaptive, 4 to 30 a sample, 17.0 on average", "Queue", "Time"], ["Means", "Histogram", "Range"]),
    "no_dropout": (
        ["no stochastic layers", "Train the model with dropout", "cross-tab"],
        ["Queue", "Picks", "Histogram", "Range", "H[alea] BALD", "H[tot] BALD"],
    ),
}


@pytest.mark.parametrize("kind", RESULT_KINDS)
def test_every_kind_of_result(kind):
    text, (present, absent) = get_report_text(make_result(kind)), EXPECTED[kind]
    assert [phrase for phrase in present if phrase not in text] == []
    assert [phrase for phrase in (*absent, " nan") if phrase in text] == []


def test_pool_picks_are_listed_and_validation_picks_have_a_warning():
    pool = replace(add_run_info(make_result(), role="pool", acquisition="power_bald"), picks=torch.tensor([9, 0]))
    assert [cells[1] for cells in get_table_rows(pool, "Picks: 2 to label next, by power_bald")] == ["9", "0"]
    assert "do not train on them" not in get_report_text(pool)
    assert "validation samples: inspect them, but do not train on them" in get_report_text(add_run_info(make_result()))


def test_probe_scores_streams_and_non_finite_samples_are_reported():
    preds = torch.randn(2, 9, 3)
    preds[0, :2] = torch.nan
    result = replace_info(score_passes(preds), indexed=False)
    text = get_report_text(replace(result, summary={**result.summary, "ood_auroc": 0.875, "ood_fpr95": 0.25}))
    for phrase in ("7 used", "2 left out for non-finite", "order of arrival", "ood_auroc 0.8750", "ood_fpr95 0.2500"):
        assert phrase in text


def test_report_lists_fallbacks_augmentation_and_added_dropout():
    info = {"fallbacks": ("vectorised: TypeError: no", "stacked: its rows mix"), "path": "branching", "masks": "native"}
    text = get_report_text(
        add_run_info(make_result(), augmentation=(Site("flip", "bernoulli"),), added_dropout=0.2, **info)
    )
    for phrase in (
        "Fallback vectorised: TypeError: no Fallback stacked: its rows mix",
        "Augmentation 1 site stayed off",
        "rate 0.2, before the last layer with weights. The model was not trained with it",
        "Path branching: a sample was copied",
        "depend on the seed, batches, device and torch version",
    ):
        assert phrase in text


def test_what_was_scored_is_on_one_line():
    watched = f"the input of `{'Long' * 30}Loss` in `validation_step`"
    assert f"  Scored        {watched}" in replace_info(make_result(), watched=watched).report().splitlines()


def test_previews_fill_the_remaining_width():
    result = make_result()
    result = replace(result, previews={index: f"text {index}\n{'word ' * 50}" for index in result.queue.tolist()})
    assert [cells[1:4] for cells in get_table_rows(result, "Queue")] == [
        [f"{i}", "text", f"{i}"] for i in result.queue.tolist()
    ]
    assert {len(line) for line in result.report().splitlines() if "word" in line} == {100}


def test_a_model_without_stochastic_layers_can_have_picks():
    pool = replace(
        replace_info(make_result("no_dropout"), role="pool", acquisition="margin"), picks=torch.tensor([9, 0])
    )
    assert [cells[1] for cells in get_table_rows(pool, "Picks: 2 to label next, by margin")] == ["9", "0"]
    assert "Label next index 9, 0." in get_report_text(pool)


def test_control_characters_in_names_are_escaped():
    lines = replace_info(make_special_text_result(), name="\x1b[2J").report().split("\n")
    assert all(line.isprintable() for line in lines)
    assert any(r"two\nlines\r# title" in line for line in lines)

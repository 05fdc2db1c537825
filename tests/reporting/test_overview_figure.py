import io
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image
from scored_sets import RESULT_KINDS, add_gallery, make_result, make_special_text_result, score_passes


@pytest.mark.parametrize("kind", RESULT_KINDS)
def test_charts_of_every_kind_of_result(kind):
    figure = make_result(kind).plot()
    assert [axes.get_title().split()[0] for axes in figure.axes if axes.axison] == {
        "regression": ["Coverage", "Risk", "Aleatoric"],
        "vector_regression": ["Coverage", "Risk"],
        "unlabelled": ["Aleatoric"],
        "no_dropout": ["Reliability", "Risk"],
        "empty": [],
        "adaptive": [],
    }.get(kind, ["Reliability", "Risk", "Aleatoric"])
    assert any("Nothing to draw" in text.get_text() for text in figure.texts) == (not figure.axes)


def test_charts_show_the_result():
    result = make_result("partly_labelled")
    reliability, risk, decomposition = result.plot().axes
    count, confidence, correct = result.tables["reliability"][result.tables["reliability"][:, 0] > 0].T
    np.testing.assert_allclose(reliability.lines[1].get_xydata().T, np.stack([confidence / count, correct / count]))
    np.testing.assert_allclose(risk.lines[0].get_xydata()[1:], result.tables["risk_coverage"])
    points = np.stack([result.expected_entropy, result.bald], 1)
    groups = {"correct": result.error == 0, "incorrect": result.error == 1, "no label": result.target < 0}
    for line, (name, members) in zip(decomposition.lines, groups.items(), strict=True):
        assert line.get_label() == f"{name} ({members.sum()})"
        np.testing.assert_allclose(line.get_xydata(), points[members.numpy()])


def test_large_dataset_is_subsampled_and_its_legend_fits_the_figure():
    figure = make_result("partly_labelled", 30_000).plot()
    axes = figure.axes[-1]
    assert sum(len(line.get_xdata()) for line in axes.lines) <= 3300
    assert axes.lines[-1].get_label() == "no label (1,500 of 15,000)"
    legend = axes.get_legend().get_window_extent()
    assert figure.bbox.width * 2 / 3 <= legend.x0 < legend.x1 <= figure.bbox.width


def test_gallery_captions_the_queue_and_highlights_errors():
    result = add_gallery(make_result(class_names=["w", "x", "y", "z"], top_k=13))
    texts = [text for axes in result.plot().axes[-2:] for text in axes.texts]
    assert "index\nBALD\npred\ntrue" in [text.get_text() for text in texts]
    captions = [text for text in texts if text.get_text()[0].isdigit()]
    for caption, row in zip(captions, (result.queue // 3).tolist(), strict=True):
        pred, true = "wxyz"[result.pred[row]], "wxyz"[result.target[row]]
        assert caption.get_text() == f"{3 * row}\n{result.bald[row]:.4f}\n{pred}\n{true}"
        assert (caption.get_color() == "black") == (pred == true)


@pytest.mark.parametrize("kind", ["multiclass", "segmentation"])
def test_captions_are_legible_on_a_card_and_do_not_overlap(kind):
    names = ["automobile", "golden retriever", "traffic light", "cat"]
    figure = add_gallery(make_result(kind, class_names=names), maps=kind == "segmentation").plot()
    page = figure.axes[-1]
    card_scale = 350 / page.bbox.width
    assert min(text.get_fontsize() for text in page.texts) * figure.dpi / 72 * card_scale >= 10  # pixels
    boxes = [text.get_window_extent() for text in page.texts]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(page.bbox.x0 <= box.x0 < box.x1 <= page.bbox.x1 for box in boxes)


def test_the_legend_of_overlapping_masks_names_their_labels():
    logits = torch.randn(3, 2, 3, 6, 6) - 20
    logits[:, :, 0, :2] += 40
    logits[:, :, 2, 4:] += 40
    result = score_passes(logits, task="multilabel", class_names=["liver", "kidney", "tumour"])
    legend = result.plot().axes[-1].get_legend()
    assert [text.get_text().strip() for text in legend.get_texts()] == ["none", "liver", "tumour"]


@pytest.mark.filterwarnings("error:Glyph")
def test_a_notebook_can_draw_any_class_name():
    figure = add_gallery(make_special_text_result(), maps=True).plot()
    assert Image.open(io.BytesIO(figure._repr_png_())).size == tuple(figure.bbox.size.round())
    assert any("\n$\\x$" in text.get_text() for text in figure.axes[-1].texts)

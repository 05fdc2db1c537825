import io
import re
import runpy
import sys
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from scipy import ndimage
from scored_sets import (
    RESULT_KINDS,
    SPECIAL_TEXTS,
    add_gallery,
    add_run_info,
    make_result,
    make_special_text_result,
    score_passes,
)
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from lightning_mcdu.reporting.cells import escape_text
from lightning_mcdu.reporting.dashboards import render_images
from lightning_mcdu.reporting.dashboards.tensorboard import TensorBoardDashboard

CHARTS = {"reliability", "risk_coverage", "decomposition"}
SCORES = {"predictive_entropy", "expected_entropy", "bald", "confidence", "flip_rate"}
BY_OUTCOME = {"entropy_correct", "entropy_incorrect"}


def write_events(log_directory, key, result, pictures=False):
    dashboard = TensorBoardDashboard(TensorBoardLogger(log_directory, "", ""), "")
    dashboard.write(key, result, result.report(), 7)
    dashboard.write_pictures(key, render_images(result) if pictures else {}, 7)
    dashboard.logger.experiment.close()
    return EventAccumulator(str(log_directory), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


@pytest.fixture
def publish(tmp_path):
    return partial(write_events, tmp_path, "mcdu/val")


class RenderedText(HTMLParser):
    """A text summary as TensorBoard renders it: the tags of its HTML, its text, and its table rows."""

    def __init__(self, events, name):
        super().__init__()
        (event,) = events.Tensors(f"mcdu/val/{name}/text_summary")
        self.step, self.tags, self.text, self.rows, self.start = event.step, set(), "", [], 0
        self.feed(markdown_to_safe_html(event.tensor_proto.string_val[0]))
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.start = len(self.text)

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(self.text[self.start :])

    def handle_data(self, data):
        self.text += data

    def get_column(self, heading):
        return [row[self.rows[0].index(heading)] for row in self.rows[1:]]


def get_tag_names(events, kind, prefix):
    return {tag.removeprefix(prefix).removesuffix("/text_summary") for tag in events.Tags()[kind] if prefix in tag}


@pytest.mark.parametrize("kind", RESULT_KINDS)
def test_tags_of_every_kind_of_result(kind, publish):
    events = publish(make_result(kind))
    assert get_tag_names(events, "histograms", "mcdu/val/histogram/") == {
        **dict.fromkeys(("multiclass", "binary", "partly_labelled"), SCORES | BY_OUTCOME),
        "regression": {"predictive_variance", "aleatoric_variance", "epistemic_variance"},
        "vector_regression": {"epistemic_variance"},
        "one_sample": SCORES | {"entropy_correct" if make_result("one_sample").error == 0 else "entropy_incorrect"},
        "empty": set(),
        "adaptive": {"passes"},
        "no_dropout": (SCORES | BY_OUTCOME) - {"bald", "flip_rate"},
    }.get(kind, SCORES)
    texts = {"report"} if kind in ("empty", "no_dropout") else {"report", "queue"}
    assert get_tag_names(events, "tensors", "mcdu/val/") == texts
    assert events.Tags()["images"] == []


def test_histograms_hold_the_scores(publish):
    result = make_result("partly_labelled", 500)
    events, entropy = publish(result), result.predictive_entropy
    for name, scores in (
        ("bald", result.bald),
        ("entropy_correct", entropy[result.pred == result.target]),
        ("entropy_incorrect", entropy[(result.pred != result.target) & (result.target >= 0)]),
    ):
        (event,) = events.Histograms(f"mcdu/val/histogram/{name}")
        histogram, values = event.histogram_value, scores.double().numpy()
        assert (event.step, histogram.num, histogram.min, histogram.max) == (7, len(values), values.min(), values.max())
        assert (histogram.sum, histogram.sum_squares) == pytest.approx((values.sum(), np.square(values).sum()))
        assert histogram.bucket == np.histogram(values, [histogram.min, *histogram.bucket_limit])[0].tolist()


def test_equal_scores_get_one_bin(publish):
    (event,) = publish(score_passes(torch.randn(1, 9, 3))).Histograms("mcdu/val/histogram/bald")
    assert (event.histogram_value.bucket_limit, event.histogram_value.bucket) == ([0], [9])


def test_report_is_rendered_literally_in_fixed_width(publish):
    result = add_run_info(make_special_text_result(), name="<div>\r*a*")
    rendered = RenderedText(publish(result), "report")
    assert (rendered.step, rendered.tags) == (7, {"pre", "code"})
    assert rendered.text.strip() == result.report()


def test_queue_is_a_table_of_plain_text(publish):
    result = make_special_text_result()
    rendered = RenderedText(publish(result), "queue")
    assert rendered.tags <= {"table", "thead", "tbody", "tr", "th", "td", "br"}
    assert rendered.get_column("preview") == [escape_text(" ".join(name.split())) for name in SPECIAL_TEXTS]
    for heading in ("id", "pred", "target"):
        assert rendered.get_column(heading) == [escape_text(name).strip() for name in SPECIAL_TEXTS]
    assert rendered.get_column("BALD") == [f"{bald:.4f}" for bald in result.bald]


def test_pool_logs_its_picks_and_long_tables_are_truncated(publish):
    result = make_result("unlabelled", 200, top_k=150)
    events = publish(replace(add_run_info(result, role="pool"), picks=torch.tensor([9, 0])))
    assert RenderedText(events, "picks").get_column("index") == ["9", "0"]
    assert list(map(int, RenderedText(events, "queue").get_column("index"))) == result.queue[:100].tolist()
    assert "The first 100 of 150." in RenderedText(events, "queue").text


@pytest.mark.parametrize("kind", ["multiclass", "segmentation", "regression"])
def test_logged_images_have_the_card_size_and_show_data(kind, publish):
    events = publish(add_gallery(make_result(kind), maps=kind == "segmentation"), pictures=True)
    pages = {"gallery", "gallery_2"} if kind == "segmentation" else {"gallery"}
    assert get_tag_names(events, "images", "mcdu/val/picture/") == CHARTS | pages
    for name in CHARTS | pages:
        (event,) = events.Images(f"mcdu/val/picture/{name}")
        pixels = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))
        assert event.step == 7
        if name in pages:  # twice the size of a card, with ten tiles in the colour of the inputs in all
            assert pixels.shape == (430, 700, 3)
            assert ndimage.label((pixels == (10, 200, 30)).all(-1))[1] == 10 / len(pages)
        else:  # the size of a card, with data in blue
            assert pixels.shape == (215, 350, 3)
            assert (pixels[40:, :, 2].astype(int) - pixels[40:, :, 0] > 100).sum() > 50


def test_everything_except_images_works_without_matplotlib(publish, monkeypatch, tmp_path):
    for name in list(sys.modules):
        if re.match(r"matplotlib\.|lightning_mcdu\.reporting\.(figures|charts|gallery)", name):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    reporting = "dashboards.base", "dashboards.tensorboard", "export", "text"
    modules = *(f"reporting.{name}" for name in reporting), "history", "result"
    # None of them may import it at the top. Their fresh copies also repeat the lazy imports.
    reloaded = {name: runpy.run_path(find_spec(f"lightning_mcdu.{name}").origin) for name in modules}
    result = add_gallery(make_result())
    events = publish(result, pictures=True)
    assert (events.Tags()["images"], get_tag_names(events, "tensors", "mcdu/val/")) == ([], {"report", "queue"})
    with pytest.raises(ImportError, match=r"lightning-mcdu\[plot\]"):
        reloaded["result"]["UncertaintyResult"].plot(result)


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_layout_charts_the_three_uncertainties_of_each_set(kind, tmp_path):
    prefixes = ["mcdu/val", "mcdu/val_1", "mcdu/c++ (noisy)"]
    for prefix in prefixes:  # each with a logger of its own, as in a new process
        events = write_events(tmp_path, prefix, make_result(kind))
    event = max(events.Tensors("custom_scalars__config__"), key=lambda event: event.wall_time)
    (category,) = Layout.FromString(event.tensor_proto.string_val[0]).category
    scalars = [f"{prefix}/{key}" for prefix in prefixes for key in make_result(kind).summary]
    keys = ["predictive_entropy", "expected_entropy", "bald"]
    keys = ["predictive_variance", "aleatoric_variance", "epistemic_variance"] if kind == "regression" else keys
    for prefix, chart in zip(prefixes, category.chart, strict=True):
        matched = [tag for pattern in chart.multiline.tag for tag in scalars if re.match(pattern, tag)]
        assert matched == [f"{prefix}/{key}" for key in keys]


def test_each_score_shares_a_chart_with_its_softmax_baseline(tmp_path):
    result = make_result()
    keys = ("error_prob_auroc", "dropout_off_error_auroc", "novelty_auroc", "ood_auroc", "dropout_off_ood_auroc")
    dashboard = TensorBoardDashboard(TensorBoardLogger(tmp_path, "", ""), "")
    dashboard.write("mcdu/c++", result, "", 1)  # the keys appear only at a later validation
    result = replace(result, summary={**result.summary, **dict.fromkeys(keys, 0.7)})
    dashboard.write("mcdu/c++", result, "", 2)
    dashboard.logger.experiment.close()
    events = EventAccumulator(str(tmp_path), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    assert [category.title.split()[0] for category in layout.category] == ["Total,", "Scores"]
    matched_keys = [
        [key for pattern in chart.multiline.tag for key in result.summary if re.match(pattern, f"mcdu/c++/{key}")]
        for chart in layout.category[1].chart
    ]
    assert matched_keys == [[keys[0], "error_auroc", keys[1]], list(keys[2:])]


def test_likeliest_errors_and_most_novel_samples_are_tables(publish):
    result = make_result()
    result = replace(result, columns={**result.columns, "error_prob": torch.rand(40), "novelty": torch.randn(40)})
    events = publish(result)
    for name, column in (("likeliest_errors", "error_prob"), ("most_novel", "novelty")):
        top = result.columns[column].topk(10)
        assert RenderedText(events, name).get_column("index") == [str(3 * row) for row in top.indices.tolist()]
        assert RenderedText(events, name).get_column(column) == [f"{value:.4f}" for value in top.values]

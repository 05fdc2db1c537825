"""The tab in headless Chromium, served from the package's wheel by a real TensorBoard under a path prefix."""

import csv
import os
import shutil
from pathlib import Path

import pytest
import torch
from board_runs import CLASS_NAMES, Pictures, make_image_model, make_result
from board_server import delay_responses, find_chromium, launch_chromium, open_tab, run_tensorboard, wait_until_idle
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from tiny_runs import Classifier, fit, make_callback, make_loader, noop_step, validate
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mcdu import load_result

pytestmark = pytest.mark.skipif(
    not find_chromium() and os.environ.get("CI") != "true", reason="Chromium is not on the PATH"
)
expect.set_options(timeout=30_000)

DATA = Pictures(70)
IDS = [f"<i>{index}</i>.png" for index in range(70)]


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    tokens = TensorDataset(torch.arange(24).view(4, 6) % 5, torch.arange(24).view(4, 6) % 3)
    tagger = Classifier(nn.Sequential(nn.Embedding(5, 8), nn.Dropout(0.3), nn.Linear(8, 3)), noop_step)
    settings = {"task": "tokens", "keep_predictions": True, "class_names": CLASS_NAMES}
    validate(tagger, make_loader(tokens), export_dir=directory / "tokens", **settings)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/export_with_maps", directory / "maps/val/first")
    callback = make_callback(
        class_names=CLASS_NAMES, id_fn=lambda batch: [IDS[DATA.texts.index(text)] for text in batch[2]]
    )
    logger = TensorBoardLogger(directory, "images")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng([]):
        torch.manual_seed(0)
        patch.setattr("lightning_mcdu.trainer.publishing.render_images", lambda result: {})  # slow, and unused here
        fit(make_image_model(), callback, train=make_loader(DATA), val=make_loader(DATA), logger=logger, max_epochs=3)
    return directory


@pytest.fixture(scope="module")
def results(log_directory):
    return [load_result(path) for path in sorted(log_directory.glob("images/version_0/mcdu/val/*"))]


@pytest.fixture(scope="module")
def page(log_directory, tmp_path_factory):
    assert find_chromium(), "CI must install Chromium"
    arguments = [f"--logdir={log_directory}", "--path_prefix=/some/prefix"]
    with run_tensorboard(tmp_path_factory.mktemp("server"), *arguments) as url, launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        open_tab(page, url)
        yield page


@pytest.fixture
def tab(page):
    """The tab's frame in its initial state. A script error, an alert or a request to another host fails the test."""
    faults = []
    origin = page.url.partition("/some/prefix")[0]

    def check_request(request):
        if not request.url.startswith((f"{origin}/some/prefix/", "data:")):
            faults.append(request.url)

    listeners = {"pageerror": lambda error: faults.append(error), "dialog": lambda alert: faults.append(alert.message)}
    listeners["request"] = check_request
    for event, listener in listeners.items():
        page.on(event, listener)
    frame = page.wait_for_selector("iframe[src*=uncertainty]").content_frame()
    frame.goto(frame.url)
    wait_until_idle(frame)
    yield frame
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


def select_option(tab, select_id, label):
    tab.select_option(f"#{select_id}", label=label)
    wait_until_idle(tab)


def assert_grid(tab, result, scores, mask=None):
    """The grid must show the first page of the samples in ``mask``, by descending score."""
    order = scores.argsort(descending=True, stable=True)
    rows = order if mask is None else order[mask[order]]
    assert len(rows)
    expect(tab.locator(".card .id")).to_have_text([result.id[row] for row in rows[:48]])


def test_the_page_opens_on_the_findings_and_the_queue_of_the_latest_run(page, tab, results):
    result = results[-1]
    expect(page.get_by_role("tab", name="Uncertainty")).to_be_attached()
    expect(tab.locator("#findings")).to_contain_text(f"{result.summary['accuracy']:.2%} of 70 samples")
    assert_grid(tab, result, result.bald)
    expect(tab.locator(".card .text").first).to_have_text(DATA.texts[result.queue[0]])
    assert tab.evaluate("[...document.images].map((image) => image.naturalWidth)") == [8] * 48
    tab.click("#next-page")
    expect(tab.locator(".card")).to_have_count(22)
    tab.click("#show-report")
    expect(tab.locator("#report-text")).to_contain_text("How the scores were made")


def test_sorting_filtering_and_downloading(page, tab, results):
    result = results[0]
    select_option(tab, "validation", "epoch 0, step 9")
    select_option(tab, "sort", "Margin")
    select_option(tab, "target", CLASS_NAMES[1])
    select_option(tab, "outcome", "Right")
    assert_grid(tab, result, result.margin, (result.target == 1) & (result.pred == 1))
    expect(tab.locator(".card .right").first).to_have_text(CLASS_NAMES[1])
    with page.expect_download() as download:
        tab.click("#download")
    with open(download.value.path(), encoding="utf-8-sig") as file:
        assert [row["id"] for row in csv.DictReader(file)] == tab.locator(".card .id").all_text_contents()
    tab.fill("#id", "absent")
    expect(tab.locator("#no-samples")).to_be_visible()
    tab.click("#clear")
    assert_grid(tab, result, result.margin)


def test_a_box_in_the_plot_filters_the_grid(page, tab, results):
    result = results[-1]
    tab.locator("#plot").scroll_into_view_if_needed()
    bounds = tab.locator("#plot").bounding_box()
    page.mouse.move(bounds["x"] + 0.4 * bounds["width"], bounds["y"] + 2)
    page.mouse.down()
    page.mouse.move(bounds["x"] + bounds["width"], bounds["y"] + 0.7 * bounds["height"])
    page.mouse.up()
    wait_until_idle(tab)
    min_x, max_x, min_y, max_y = (float(field.input_value()) for field in tab.locator("#box input").all())
    x, y = result.expected_entropy, result.bald
    assert x.min() < min_x < x.max() < max_x
    assert y.min() < min_y < y.max() < max_y
    assert_grid(tab, result, result.bald, (x >= min_x) & (y >= min_y))
    threshold = float(y.quantile(0.5))
    with delay_responses(page):  # the cleared bounds must not return with one that is typed before the page reloads
        tab.click("#clear")
        tab.press("summary", "Enter")
        tab.get_by_label("Maximum of the vertical axis").fill(str(threshold))
        page.keyboard.press("Tab")
    assert_grid(tab, result, result.bald, y <= threshold)


def test_a_sample_is_reached_by_keyboard_and_has_its_history(page, tab, results):
    queue = results[-1].queue
    tab.focus("#next-page")
    for key in ("Tab", "ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(tab.locator("#sample-title")).to_have_text(f"Sample {IDS[queue[2]]}")
    first, *_, last = (result.expected_entropy[queue[2]].item() for result in results)
    chart = tab.get_by_role("img", name="Aleatoric entropy, from")
    tab.wait_for_selector("#sample-body[aria-busy=false]")
    shown = chart.get_attribute("aria-label").split()[-3::2]
    assert list(map(float, shown)) == pytest.approx([first, last], abs=0.006)
    expect(chart.locator("circle")).to_have_count(3)
    page.keyboard.press("Escape")
    expect(tab.locator(".card").nth(2)).to_be_focused()


def test_two_validations_are_compared(tab, results):
    first, _, last = results
    select_option(tab, "baseline-set", "This run")
    assert_grid(tab, last, last.bald - first.bald, last.bald > first.bald)
    became_right = (first.error == 1) & (last.error == 0)
    tab.get_by_role("button", name=f"Became right {int(became_right.sum())}").click()
    assert_grid(tab, last, first.bald - last.bald, became_right)


def test_maps_and_tokens_are_shown(page, tab, log_directory):
    select_option(tab, "run", "maps")
    tab.click(".card")
    expect(tab.locator("canvas")).to_have_count(3)
    page.keyboard.press("Escape")
    select_option(tab, "run", "tokens")
    tab.click(".card")
    result = load_result(log_directory / "tokens/val/epoch=0-step=0")
    labels = result.maps[result.queue[0]]["pred"].tolist()
    expected = [f"{position}{CLASS_NAMES[label]}" for position, label in enumerate(labels)]
    expect(tab.locator(".tokens li")).to_have_text(expected)


def test_the_theme_follows_tensorboard(page, tab):
    for theme, colour in (("Dark", "rgb(48, 48, 48)"), ("Light", "rgb(255, 255, 255)")):
        page.click("app-header-dark-mode-toggle button")
        page.get_by_role("menuitem", name=theme).click()
        expect(tab.locator("body")).to_have_css("background-color", colour)


def test_a_live_run_is_followed_from_an_empty_directory_past_a_damaged_export(tab, log_directory, tmp_path):
    for run in list(log_directory.iterdir()):
        run.rename(tmp_path / run.name)
    directory = log_directory / "live/val"
    try:
        expect(tab.locator("#notice")).to_contain_text("No uncertainty results yet")
        for step in (1, 2):
            result = make_result(step, range(70), tuple(IDS))
            result.save(directory / f"epoch=0-step={step}")
            assert_grid(tab, result, result.bald)
        (directory / "epoch=0-step=3").mkdir()
        (directory / "epoch=0-step=3/meta.json").write_text("{")
        select_option(tab, "validation", "epoch 0, step 3 (unreadable)")
        expect(tab.locator("#notice")).to_contain_text("is damaged")
        select_option(tab, "validation", "Latest: epoch 0, step 2")
        expect(tab.locator(".card").first).to_be_visible()
    finally:
        shutil.rmtree(directory.parent, ignore_errors=True)
        for run in tmp_path.iterdir():
            run.rename(log_directory / run.name)

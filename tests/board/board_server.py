"""Run a real TensorBoard with the package's wheel, and open its Uncertainty tab in Chromium."""

import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
START_TIMEOUT_SECONDS = 120
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu", "--disable-quic"]


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


def install_wheel(directory):
    """Build the wheel and unpack it, which is all that installing a pure-Python wheel does. Return its location."""
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(directory), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site-packages")
    return directory / "site-packages"


@contextmanager
def run_tensorboard(work_directory, *arguments):
    """Yield the URL of a TensorBoard on a free loopback port."""
    environment = os.environ | {"PYTHONPATH": str(install_wheel(work_directory))}
    command = [sys.executable, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", *arguments]
    log_path = work_directory / "tensorboard.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, cwd=work_directory, env=environment, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not (match := re.search(r"at (http://127\.0\.0\.1:\S+) ", log_path.read_text())):
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.1)
            yield match[1]
        finally:
            process.terminate()


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)


def open_tab(page, url):
    """Load TensorBoard with the Uncertainty tab active, and return the tab's frame once it has loaded."""
    page.set_default_timeout(1000 * START_TIMEOUT_SECONDS)
    page.goto(f"{url}#uncertainty")
    frame = page.wait_for_selector("iframe[src*=uncertainty]").content_frame()
    wait_until_idle(frame)
    return frame


def wait_until_idle(frame):
    frame.wait_for_selector("body[aria-busy=false]")


@contextmanager
def delay_responses(page):
    """Keep the tab's requests pending until the block ends, as a slow server does."""
    routes = []
    page.route("**/plugin/uncertainty/**", lambda route: routes.append(route))
    try:
        yield
    finally:
        page.unroute_all()  # continues the pending requests
    assert routes

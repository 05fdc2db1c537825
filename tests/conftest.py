import multiprocessing
import os

import pytest
import torch

# Tiny models gain nothing from threads, and on a busy machine waiting threads slow them a hundredfold.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Workers and ranks then share the slow imports.
multiprocessing.set_forkserver_preload(["lightning_mcdu.callback", "pytest", "scipy.stats", "torch._dynamo"])


def pytest_configure(config):
    """A dataset that is skipped fails its test, unless the test expects the warning."""
    config.addinivalue_line("filterwarnings", "error:MC dropout skipped the set")


def pytest_itemcollected(item):
    """Ignore Lightning's warnings about workers and logging intervals."""
    item.add_marker(pytest.mark.filterwarnings(r"ignore:::(pytorch_)?lightning\."))


@pytest.fixture
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

import pytest


@pytest.fixture(autouse=True)
def _always_use_temporary_directory(use_temporary_directory):
    """A Trainer writes its logs and exports to the working directory."""

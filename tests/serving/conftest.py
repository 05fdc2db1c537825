import pytest
from serving_tools import draw_classes, train_classifier

from lightning_mcdu import MCDropoutPredictor


@pytest.fixture(scope="session")
def calibrated_predictor():
    """Tests must not change it."""
    return MCDropoutPredictor(train_classifier()).calibrate(draw_classes(1500, seed=1), max_error=0.1)

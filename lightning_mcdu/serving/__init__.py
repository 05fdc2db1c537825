"""Serving a model with its masks and its calibration."""

from lightning_mcdu.serving.predictor import MCDropoutPredictor

__all__ = ["MCDropoutPredictor"]

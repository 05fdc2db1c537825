"""The torchmetrics metric, which accumulates the scores of a dataset for every interface."""

from lightning_mcdu.metric.uncertainty import MCDropoutUncertainty

__all__ = ["MCDropoutUncertainty"]

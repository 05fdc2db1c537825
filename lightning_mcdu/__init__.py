"""Monte Carlo dropout uncertainty for PyTorch Lightning.

Each name is imported on first use, so that importing the package loads neither torch nor Lightning.
"""

lazy import lightning_mcdu.functional as functional
lazy from lightning_mcdu.active import ActivePool
lazy from lightning_mcdu.active.labelling import LabellingProject
lazy from lightning_mcdu.callback import MCDropoutUncertaintyCallback
lazy from lightning_mcdu.errors import MCDropoutError
lazy from lightning_mcdu.estimate import estimate_uncertainty, sample_passes
lazy from lightning_mcdu.history import History, load_history
lazy from lightning_mcdu.metric import MCDropoutUncertainty
lazy from lightning_mcdu.result import UncertaintyResult, load_result
lazy from lightning_mcdu.serving import MCDropoutPredictor
lazy from lightning_mcdu.temperature import fit_temperature

__version__ = "0.3.0"

__all__ = [
    "ActivePool",
    "History",
    "LabellingProject",
    "MCDropoutError",
    "MCDropoutPredictor",
    "MCDropoutUncertainty",
    "MCDropoutUncertaintyCallback",
    "UncertaintyResult",
    "estimate_uncertainty",
    "fit_temperature",
    "functional",
    "load_history",
    "load_result",
    "sample_passes",
]

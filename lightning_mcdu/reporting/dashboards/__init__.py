"""Log reports, tables and images to TensorBoard, W&B and MLflow. To support another logger, add a ``Dashboard``."""

from lightning_mcdu.reporting.dashboards.base import Dashboard, Pictures, render_images
from lightning_mcdu.reporting.dashboards.mlflow import MLflowDashboard
from lightning_mcdu.reporting.dashboards.tensorboard import TensorBoardDashboard
from lightning_mcdu.reporting.dashboards.wandb import WandbDashboard

__all__ = ["DASHBOARDS", "Dashboard", "Pictures", "render_images"]

# Keyed by the logger's class name, which is the same in `lightning.pytorch` and `pytorch_lightning`.
DASHBOARDS: dict[str, type[Dashboard]] = {
    "TensorBoardLogger": TensorBoardDashboard,
    "WandbLogger": WandbDashboard,
    "MLFlowLogger": MLflowDashboard,
}

"""A pool whose labels come from annotators in rounds, and are stored in a directory."""

lazy from lightning_mcdu.active.labelling.project import LabellingProject

__all__ = ["LabellingProject"]

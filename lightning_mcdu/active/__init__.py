"""Active learning: the acquisition rules that select samples to label, and the pool that tracks labelled samples."""

lazy from lightning_mcdu.active.collector import Collector
lazy from lightning_mcdu.active.pool import ActivePool
lazy from lightning_mcdu.active.rules import Acquisition, Round, Rule, check_acquisition, find_rule
lazy from lightning_mcdu.data.views import PoolView

__all__ = ["Acquisition", "ActivePool", "Collector", "PoolView", "Round", "Rule", "check_acquisition", "find_rule"]

"""Evaluation of one dataset, shared by the callback, ``estimate_uncertainty`` and ``fit_temperature``."""

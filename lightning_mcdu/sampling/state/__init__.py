"""Preserving the state of a model, so that the passes have no side effects."""

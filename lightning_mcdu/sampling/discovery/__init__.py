"""Tracing a model, and finding the settings that enable its training-time randomness."""

"""Intercepting the random functions of torch, and supplying their random numbers."""

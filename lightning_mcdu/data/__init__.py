"""Batch parsing, data loading, sample identity, and sharding across ranks."""

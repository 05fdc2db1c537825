"""Calling a model whose parameters ``fully_shard`` has divided between the ranks."""

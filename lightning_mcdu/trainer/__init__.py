"""Everything that depends on Lightning's Trainer: when to evaluate, which batches it brings, and publishing."""

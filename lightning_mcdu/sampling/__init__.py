"""Running a model with its training-time noise enabled, without changing its state."""

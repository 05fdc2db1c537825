"""What object detection adds to the ``Evaluator``: its ``PredictionFn``, its runner, and the collection of boxes."""

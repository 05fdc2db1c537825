"""The callback with no arguments on other libraries' modules, against a loop in train mode.

``python -m benchmarks.libraries [LIBRARY ...]`` prints a table, and fails if any row disagrees with the loop. The
libraries are no part of the test extra. Install them beside the package::

    pip install torch==2.15.0  # MONAI does not import with 2.16
    pip install torchgeo monai torch-geometric segmentation-models-pytorch transformers datasets
    pip install chemprop
    pip install pytorch-tabular

The last brings older versions of pandas and torchmetrics, so give it a virtual environment of its own. Libraries that
are not installed are listed as such. All data is synthetic, and no weights are downloaded.
"""

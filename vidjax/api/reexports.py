"""Re-exports public names of `data_pipelines` for the relative imports of `__init__.pyi`."""

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import show_progress
from data_pipelines.datasets.dataset import DataInfo, Dataset, open_dataset
from data_pipelines.loader import evaluation_batches, training_batches

__all__ = [
    "DataInfo",
    "Dataset",
    "InputError",
    "evaluation_batches",
    "open_dataset",
    "show_progress",
    "training_batches",
]

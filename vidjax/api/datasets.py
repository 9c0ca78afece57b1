"""Opens a dataset through a config's model family."""

from data_pipelines.common.types import PathLike
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.storage import cache
from data_pipelines.storage.paths import to_absolute_path
from vidjax import distributed
from vidjax.configuration import Config
from vidjax.inference.registry import get_config_family


def open_config_dataset(
    config: Config, path: PathLike | None, run_directory: PathLike | None = None
) -> Dataset:
    """Opens a dataset in the format that the model family of `config` reads.

    Args:
        config: The training config.
        path: The path of the data, or None for the family's generated demo data.
        run_directory: A shared directory for the data that several hosts prepare jointly.
    """
    family = get_config_family(config)
    if path is None:
        with distributed.run_leader_first(cache.get_cache_directory()):
            path = family.make_demo_data()
    shared_directory = None if run_directory is None else to_absolute_path(run_directory)
    with distributed.share_data_work(shared_directory):
        return family.open_dataset(config, path)

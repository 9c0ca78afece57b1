"""Implements `vidjax.demo_data`."""

from etils import epath

from data_pipelines.common.errors import check_choice
from data_pipelines.synthetic.search_library import ensure_demo_library
from data_pipelines.synthetic.videos import ensure_demo_videos
from data_pipelines.synthetic.youtube8m import ensure_demo_shards

_GENERATORS = {
    "videos": ensure_demo_videos,
    "shards": ensure_demo_shards,
    "copies": ensure_demo_library,
}


def demo_data(kind: str = "videos") -> epath.Path:
    """Returns a directory of synthetic data in the cache, and generates it on first use.

    Args:
        kind: "videos" for labeled videos in `SPLIT/CLASS/*.mp4`, "shards" for YouTube-8M records in
            `video/` and `frame/`, or "copies" for a `library/` to index and `queries/` to search
            for.

    Raises:
        InputError: If `kind` is unknown.
    """
    check_choice("kind", kind, _GENERATORS)
    return _GENERATORS[kind]()

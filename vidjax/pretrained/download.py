"""Downloads files from the Hugging Face Hub, unless a cache has them."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import LineProgressBar, is_interactive, log
from data_pipelines.storage import cache

WEIGHTS_FILE_NAME = "model.safetensors"
REPOSITORY_ID_PATTERN = re.compile(
    r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)(?<!\.pth)(?<!\.pt)(?<!\.bin)"
)
"""Matches "owner/name", unless it ends like the path of a weights file."""
_HUB_TIMEOUT_SECONDS = 10
_MAX_CAUSE_LENGTH = 200


def fetch_from_hub(
    repository_id: str, file_names: Sequence[str], *, revision: str = "main", alternative: str
) -> dict[str, Path]:
    """Returns local copies of a repository's files. It uses the network only if the caches miss.

    Args:
        repository_id: The repository, as "owner/name".
        file_names: The files to fetch.
        revision: A branch or a commit hash.
        alternative: Another remedy for a failed download, which ends the error message.

    Returns:
        The path of each file, by name.

    Raises:
        InputError: If a download fails. The message lists the missing files' URLs.
    """
    manual_directory = Path(cache.get_cache_directory() / "weights" / repository_id)
    paths = {name: manual_directory / name for name in file_names}
    if all(path.is_file() for path in paths.values()):
        return paths
    import huggingface_hub as hub

    for name in file_names:
        cached_path = hub.try_to_load_from_cache(repository_id, name, revision=revision)
        if isinstance(cached_path, str) and not paths[name].is_file():
            paths[name] = Path(cached_path)
    missing_names = [name for name, path in paths.items() if not path.is_file()]
    if not missing_names:
        return paths
    log.info("Downloading %s from Hugging Face.", repository_id)
    # The Hub's own bar would also appear when logging is off, and redraw itself in a log file.
    use_hub_bar = log.isEnabledFor(logging.INFO) and is_interactive()
    tqdm_class: Any = None if use_hub_bar else LineProgressBar
    try:
        # Fail early without a network: the download itself would retry for 30 seconds or more.
        url = hub.hf_hub_url(repository_id, missing_names[0], revision=revision)
        hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS)
        for name in missing_names:
            paths[name] = Path(
                hub.hf_hub_download(repository_id, name, revision=revision, tqdm_class=tqdm_class)
            )
    except Exception as error:  # The Hub client and its HTTP library raise many exception types.
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH]
        urls = "".join(
            f"  https://huggingface.co/{repository_id}/resolve/{revision}/{name}\n"
            for name in missing_names
        )
        raise InputError(
            f"Cannot download {repository_id} ({cause}). On another machine, download\n{urls}"
            f"into\n  {manual_directory}\nor {alternative}."
        ) from None
    return paths

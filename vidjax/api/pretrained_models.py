"""Implements `vidjax.list_pretrained_models`."""

from typing import Any

from vidjax.pretrained.catalog import CATALOG


def list_pretrained_models() -> list[dict[str, Any]]:
    """Lists the pre-trained models whose revisions are pinned. It downloads nothing.

    Other sizes of the same families load by their Hub names too, from the latest revision.

    Returns:
        One dict per model, with "model" (its Hub name), "revision", "license", "download_mb",
        "parameters_millions", "gflops_per_video" and "summary".
    """
    return [{"model": name, **entry._asdict()} for name, entry in CATALOG.items()]

"""The pre-trained video backbones whose revisions vidjax pins."""

from typing import NamedTuple


class CatalogEntry(NamedTuple):
    """The description of a model on the Hugging Face Hub.

    Attributes:
        revision: The commit that is downloaded.
        license: The SPDX identifier of the weights' license.
        download_mb: The size of the weights file, in megabytes.
        parameters_millions: The number of parameters of the video backbone, in millions.
        gflops_per_video: The cost of embedding one video, with a multiply-add counted as two.
        summary: What the model was trained on, and what it suits.
    """

    revision: str
    license: str
    download_mb: int
    parameters_millions: int
    gflops_per_video: int
    summary: str


CATALOG = {
    "microsoft/xclip-base-patch32": CatalogEntry(
        revision="a2e27a78a2b5d802e894b8a1ef14f3a8ce490963",
        license="MIT",
        download_mb=786,
        parameters_millions=126,
        gflops_per_video=72,
        summary="Video and text, trained on Kinetics-400's labels. It also gives zero-shot labels.",
    ),
    "facebook/dinov2-small": CatalogEntry(
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        license="Apache-2.0",
        download_mb=88,
        parameters_millions=22,
        gflops_per_video=98,
        summary="Images, trained without labels. It encodes each frame separately.",
    ),
    "facebook/vjepa2-vitl-fpc64-256": CatalogEntry(
        revision="b3c1679b7c34d3255ef3547f27c7b226aefab26f",
        license="MIT",
        download_mb=1304,
        parameters_millions=304,
        gflops_per_video=1656,
        summary="Video, trained without labels. It encodes motion, and needs an accelerator.",
    ),
}
"""By Hub name."""

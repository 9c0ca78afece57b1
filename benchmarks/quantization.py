"""Measures the accuracy cost of 8-bit quantization, with the default logistic model.

    python -m benchmarks.quantization EXTRACTED

The unquantized features come from the cache of `vidjax extract`, so run that first.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import vidjax
from data_pipelines.records import tfrecord
from data_pipelines.youtube8m.quantization import dequantize
from data_pipelines.youtube8m.schema import encode_record
from vidjax.api.datasets import open_config_dataset
from vidjax.api.extract import get_feature_cache
from vidjax.youtube8m.feature_extractor import pca_to_whitening


def main() -> None:
    """Prints the mean metrics of three seeds, for quantized and for float features."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extracted", type=Path)
    extracted_directory = parser.parse_args().extracted
    config = vidjax.load_config("yt8m_logistic")
    with tempfile.TemporaryDirectory() as temporary_directory:
        _write_unquantized_records(
            open_config_dataset(config, extracted_directory), Path(temporary_directory)
        )
        config.shards.update(
            vocabulary=str(extracted_directory / "vocabulary.csv"), pca=str(extracted_directory)
        )
        for name, data_path in ("8 bits", extracted_directory), ("floats", temporary_directory):
            results = []
            for config.seed in range(3):
                with tempfile.TemporaryDirectory() as workdir:
                    results.append(vidjax.train(config, data_path, workdir).results)
            means = {
                key: np.mean([result[key] for result in results])
                for key in ("hit_at_1", "gap", "map")
            }
            print(
                f"{name}, mean of three seeds:",
                *(f"{key} {mean:.3f}" for key, mean in means.items()),
            )


def _write_unquantized_records(dataset: vidjax.Dataset, output_directory: Path) -> None:
    """Writes the video-level records of `dataset` without rounding or clipping."""
    pca = dataset.features.pca
    min_value = dequantize(0)
    for split, source in ("train", dataset.train), ("validate", dataset.eval):
        with (output_directory / f"{split}.tfrecord").open("wb") as file:
            for index, (video_id, digest_value) in enumerate(
                zip(source.get_ids(), source.digests, strict=True)
            ):
                digest = f"{digest_value:016x}"
                labels = source.labels.take([index]).flatten().tolist()
                features = np.load(get_feature_cache(str(pca["weights_digest"])).get_path(digest))
                unrounded_codes = (pca_to_whitening(pca).apply(features) - min_value) / (
                    dequantize(1) - min_value
                )
                provenance = dataset.features.space, digest
                tfrecord.write_record(
                    file,
                    encode_record(
                        video_id, labels, unrounded_codes, has_frames=False, provenance=provenance
                    ),
                )


if __name__ == "__main__":
    main()

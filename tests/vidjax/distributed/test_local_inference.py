"""Each inference command shards its batches over four devices, and matches one device's results."""

import functools
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import save_file

import vidjax
from data_pipelines.synthetic.youtube8m import write_shards
from tests.helpers.launcher import run_on_hosts
from tests.helpers.recipes import SHALLOW_BACKBONE, make_shallow_config
from tests.helpers.visil import make_scene, make_small_model, write_resnet_weights, write_videos
from tests.helpers.youtube8m import make_quick_config, open_shard_dataset
from tests.vidjax.youtube8m.test_extraction import IMAGE, KEY, SmallInception
from vidjax.distributed import devices
from vidjax.models import BACKBONES, ResNet3D, visil
from vidjax.numerics.vectors import l2_normalize
from vidjax.pretrained.converters.torch import to_torch
from vidjax.visil import batched_similarity
from vidjax.visil.model import SimilarityModel
from vidjax.youtube8m import feature_extractor

TOLERANCES = {
    "predict": 1e-5,
    "embed": 1e-5,
    "predict_features": 1e-5,
    "extract": 0.05,  # The features are quantized to bytes.
    "index": 0.01,
    "score": 1e-5,
}


def make_commands(root, output_directory):
    """Returns functions that run a command each, and return its result as an array."""
    videos = root / "videos"

    def run_predict(run, inputs):
        records = vidjax.predict(root / run, inputs)
        return [[label["score"] for label in record["labels"]] for record in records]

    def run_extract():
        with mock.patch.object(feature_extractor, "InceptionV3", SmallInception):
            vidjax.extract(videos, output_directory / "records", weights=root / "small.safetensors")
        source = open_shard_dataset(output_directory / "records", audio=False).train
        return np.abs(source.read_means(np.arange(len(source)), False))  # A PCA axis has no sign.

    def run_index():
        base = make_small_model(str(root / "resnet.safetensors"))
        size = base.extractor.spec.region_shape[1]
        whitening = {"mean": np.zeros(size, "f4"), "projection": np.eye(size, 32, dtype="f4")}
        model = SimilarityModel(base.spec, {}, {"whitening": whitening})
        vidjax.index(videos, output_directory / "index", model)
        (record,) = vidjax.Index(output_directory / "index").search_each(videos / "a/v0.mp4", top=1)
        return [match["score"] for match in record["matches"]]

    def run_score():
        rng = np.random.default_rng(0)
        query, *targets = (
            visil.Regions(
                l2_normalize(rng.normal(size=(count, 2, 8)), visil.NORM_EPSILON),
                np.ones((count, 2)),
            )
            for count in (9, 5, 14, 300)
        )
        return batched_similarity.compute_scores(
            query, targets, jax.jit(visil.init_comparator)(KEY)
        )

    return {
        "predict": functools.partial(run_predict, "classifier", videos),
        "embed": lambda: vidjax.embed(root / "classifier", videos).embeddings,
        "predict_features": functools.partial(run_predict, "features", root / "shards"),
        "extract": run_extract,
        "index": run_index,
        "score": run_score,
    }


def record_shard_counts(command):
    """Returns the result, and the highest shard count among each batch's inputs and outputs."""
    input_counts, output_counts = [], []
    shard_batch, iter_host_results = devices.shard_batch, devices.iter_host_results

    def count_shards(tree):
        return min(
            len({shard.index for shard in x.addressable_shards}) for x in jax.tree.leaves(tree)
        )

    def record_input(*arguments):
        input_counts.append(count_shards(batch := shard_batch(*arguments)))
        return batch

    def record_outputs(results):
        for result in results:
            input_count = input_counts.pop(0) if input_counts else 1
            output_counts.append(max(input_count, count_shards(result)))
            yield result

    with (
        mock.patch.object(devices, "shard_batch", record_input),
        mock.patch.object(
            devices, "iter_host_results", lambda results: iter_host_results(record_outputs(results))
        ),
    ):
        return {"result": np.asarray(command()).tolist(), "shard_counts": output_counts}


def run_on_four_devices(root):
    BACKBONES[SHALLOW_BACKBONE] = functools.partial(ResNet3D, "basic", (1, 1))
    commands = make_commands(Path(root), Path(root) / "four_devices")
    print(json.dumps({name: record_shard_counts(command) for name, command in commands.items()}))


@pytest.fixture(scope="module")
def root(cache_directory, moving_videos, tmp_path_factory):
    root = tmp_path_factory.mktemp("local_inference")
    for label, seeds in ("a", range(3)), ("b", range(3, 5)):
        write_videos(root / "videos" / label, **{f"v{seed}": make_scene(seed, 3) for seed in seeds})
    (root / "shards").mkdir()
    write_shards(
        epath.Path(root / "shards"),
        (40, 7),
        class_count=8,
        feature_dims=(32, 8),
        frame_count_range=(3, 8),
    )
    write_resnet_weights(root / "resnet.safetensors")
    save_file(to_torch(SmallInception().init(KEY, IMAGE)), root / "small.safetensors")
    vidjax.train(
        make_shallow_config("finetune", eval__final=False), moving_videos, root / "classifier"
    )
    config = make_quick_config("yt8m_moe", steps=2, eval__final=False)
    vidjax.train(config, root / "shards", root / "features")
    return root


@pytest.fixture(scope="module")
def outcomes(root):
    (result,) = run_on_hosts(root, run_on_four_devices, root, host_count=1, device_count=4)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", TOLERANCES)
def test_command_shards_every_batch_and_matches_one_device(root, outcomes, tmp_path, name):
    assert set(outcomes[name]["shard_counts"]) == {4}
    expected = make_commands(root, tmp_path)[name]()
    np.testing.assert_allclose(outcomes[name]["result"], expected, atol=TOLERANCES[name])

"""Distinguishes frame-feature records from video records without parsing them."""

from collections.abc import Sequence

from data_pipelines.records import tfrecord
from data_pipelines.records.readers import is_array_record
from data_pipelines.storage import filesystem

# Each key is preceded by its length, as in the protobuf wire format.
_FEATURE_KEYS = (b"\x08mean_rgb", b"\x09mean_inc3", b"\x03rgb", b"\x04inc3")


def contains_features(shards: Sequence[str]) -> bool:
    """Returns whether the first record of a dataset contains frame features.

    Args:
        shards: The paths of the dataset's record files.
    """
    return is_feature_record(read_first_record(shards))


def is_feature_record(payload: bytes) -> bool:
    """Returns whether a record has a feature key and no image key.

    Args:
        payload: The serialized record.
    """
    has_feature_key = any(b"\n" + key + b"\x12" in payload for key in _FEATURE_KEYS)
    return has_feature_key and b"image/encoded" not in payload


def read_first_record(shards: Sequence[str]) -> bytes:
    """Returns the first record of the first nonempty TFRecord file, or b"" if there is none.

    Args:
        shards: The paths of the record files. ArrayRecord files are skipped.
    """
    for shard in shards:
        if not is_array_record(shard) and filesystem.get_size_and_mtime(shard)[0]:
            return tfrecord.read_record(shard, 0)
    return b""

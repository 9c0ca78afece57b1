"""Tests the Example messages against TensorFlow's definitions."""

from data_pipelines.records import protos


def test_sequence_example_serializes_like_tensorflow():
    from tensorflow_datasets.proto import tf_example_generated_pb2 as reference_protos

    def fill_and_serialize(record):
        record.context.feature["id"].float_list.value.append(7)  # The next line replaces it.
        record.context.feature["id"].bytes_list.value.append(b"\xff")
        record.context.feature["labels"].int64_list.value.extend([3, -1, 2**40])
        record.feature_lists.feature_list["rgb"].feature.add().float_list.value.extend([0.5, 2])
        return record.SerializeToString(deterministic=True)

    payload = fill_and_serialize(reference_protos.SequenceExample())
    assert fill_and_serialize(protos.parse_sequence_example()) == payload
    assert protos.parse_example(payload).features.feature["id"].WhichOneof("kind") == "bytes_list"

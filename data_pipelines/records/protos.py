"""Defines TensorFlow's Example messages without importing TensorFlow.

TFDS also defines them, but importing it takes half a second, and can deadlock between two threads.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALAR_TYPES = {"bytes", "float", "int64", "string"}
# Each field's type and name, in field number order from 1. A leading "*" marks a repeated field.
_MESSAGE_FIELDS = {
    "BytesList": ["*bytes value"],
    "FloatList": ["*float value"],
    "Int64List": ["*int64 value"],
    "Feature": ["BytesList bytes_list", "FloatList float_list", "Int64List int64_list"],
    "FeatureList": ["*Feature feature"],
    "Features": ["*Features.FeatureEntry feature"],
    "FeatureLists": ["*FeatureLists.FeatureListEntry feature_list"],
    "Example": ["Features features"],
    "SequenceExample": ["Features context", "FeatureLists feature_lists"],
}


def _make_descriptor(name: str, fields: list[str]) -> descriptor_pb2.DescriptorProto:
    message = descriptor_pb2.DescriptorProto(name=name)
    for field_number, declaration in enumerate(fields, 1):
        type_name, field_name = declaration.lstrip("*").split()
        label = _Field.LABEL_REPEATED if declaration.startswith("*") else _Field.LABEL_OPTIONAL
        field = message.field.add(name=field_name, number=field_number, label=label)
        if type_name in _SCALAR_TYPES:
            field.type = getattr(_Field, f"TYPE_{type_name.upper()}")
        else:
            field.type = _Field.TYPE_MESSAGE
            field.type_name = f".{type_name}"
        if entry_name := type_name.partition(".")[2]:
            value_type = entry_name.removesuffix("Entry")
            map_entry = _make_descriptor(entry_name, ["string key", f"{value_type} value"])
            map_entry.options.map_entry = True
            message.nested_type.append(map_entry)
        if name == "Feature":
            field.oneof_index = 0
    if name == "Feature":
        message.oneof_decl.add(name="kind")
    return message


_pool = descriptor_pool.DescriptorPool()
_pool.Add(
    descriptor_pb2.FileDescriptorProto(
        name="example.proto",
        syntax="proto3",
        message_type=[_make_descriptor(name, fields) for name, fields in _MESSAGE_FIELDS.items()],
    )
)
_Example = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))
_SequenceExample = message_factory.GetMessageClass(_pool.FindMessageTypeByName("SequenceExample"))


def parse_example(payload: bytes = b"") -> Any:
    """Returns a `tf.train.Example` message.

    Args:
        payload: The serialized message. The default parses to an empty message.
    """
    return _Example.FromString(payload)


def parse_sequence_example(payload: bytes = b"") -> Any:
    """Returns a `tf.train.SequenceExample` message.

    Args:
        payload: The serialized message. The default parses to an empty message.
    """
    return _SequenceExample.FromString(payload)

"""The protobuf messages of TF's files, in a pool of our own so that they coexist with TF's and keep unknown fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from bridge.core.errors import Malformed

# Each field is "type name number"; a star marks a repeated one.
_SCHEMA = {
    "Dim": "int64 size 1",
    "Shape": "*Dim dims 2, bool unknown_rank 3",
    "Extent": "int64 start 1, int64 length 2",
    "Slice": "*Extent extents 1",
    "Version": "int32 producer 1, int32 min_consumer 2",
    # `description` is ours, and present, if empty, in all that we write. TF skips a field that it does not know.
    "Header": "int32 shards 1, int32 big_endian 2, Version version 3, bytes description 7357, bool is_no_step 7358",
    "Tiles": "int32 axis 1, int64 height 2, int64 width 3, bytes crcs 4",  # ours too
    "Entry": "int32 dtype 1, Shape shape 2, int32 shard 3, int64 offset 4, int64 size 5, fixed32 crc 6, "
    "*Slice slices 7, Tiles tiles 7357",
    "Edge": "int32 node 1, string name 2",
    "Attribute": "string name 1, string variable_name 2, string key 3",
    "Slot": "int32 variable 1, string name 2, int32 node 3",
    "Flag": "bool value 1",
    "Node": "*Edge edges 1, *Attribute attributes 2, *Slot slots 3, bytes saver 4, Flag has_values 5",
    "Graph": "*Node nodes 1",
    "State": "string model_checkpoint_path 1, *string all_model_checkpoint_paths 2, "
    "*double all_model_checkpoint_timestamps 3, double last_preserved_timestamp 4",
    "Fingerprint": "uint64 checkpoint_hash 5, string uuid 7",
    "KerasObject": "int32 number 2, string config 5",
    "KerasMetadata": "*KerasObject nodes 1",
    # Floats are declared as integers of their width, so that NaN payloads come through.
    "V1Values": "bytes raw 4, *fixed32 floats 5, *fixed64 doubles 6, *int32 ints 7, *bytes strings 8, "
    "*fixed32 complex64s 9, *int64 int64s 10, *bool bools 11, *fixed64 complex128s 12, *int32 halves 13",
    "V1Tensor": "string name 1, Shape shape 2, int32 dtype 3, *Slice slices 4",
    "V1Contents": "*V1Tensor tensors 1",
    "V1Data": "V1Values values 3",
    "V1Record": "V1Contents contents 1, V1Data data 2",
}

DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 8: "complex64",
    9: "int64", 10: "bool", 11: "qint8", 12: "quint8", 13: "qint32", 14: "bfloat16", 15: "qint16", 16: "quint16",
    17: "uint16", 18: "complex128", 19: "float16", 21: "variant", 22: "uint32", 23: "uint64", 24: "float8_e5m2",
    25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz", 28: "float8_e5m2fnuz", 29: "int4",
    30: "uint4", 31: "int2", 32: "uint2", 33: "float4_e2m1fn",
}  # fmt: skip
DTYPE_NUMBERS = {name: number for number, name in DTYPES.items()}


def declare(package: str, schema: Mapping[str, str], enums: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
    """The class of each message, by its name."""
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto2")
    for enum, values in enums.items():
        declared_enum = file.enum_type.add(name=enum)
        for name, value in values.items():
            declared_enum.value.add(name=name, number=value)
    for message, fields in schema.items():
        declared = file.message_type.add(name=message)
        for kind, name, number in map(str.split, fields.split(",")):
            field = declared.field.add(name=name, number=int(number))
            field.label = field_type.LABEL_REPEATED if kind[0] == "*" else field_type.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in schema or kind in enums:
                field.type = field_type.TYPE_ENUM if kind in enums else field_type.TYPE_MESSAGE
                field.type_name = f".{package}.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file])  # the one call that protobuf 3.20 and all later releases have
    return {message: classes[f"{package}.{message}"] for message in schema}


_DECLARED = declare("bridge", _SCHEMA, {})
_CLASSES: list[Any] = [
    _DECLARED[name] for name in ("Header", "Entry", "Graph", "State", "Fingerprint", "KerasMetadata", "V1Record")
]
Header, Entry, Graph, State, Fingerprint, KerasMetadata, V1Record = _CLASSES


def parse(message: Any, data: bytes) -> Any:
    try:
        return message.FromString(data)
    except DecodeError as error:
        raise Malformed(f"a record of type {message.DESCRIPTOR.name} does not parse") from error


def require_text(*fields: str | bytes) -> None:
    """protobuf gives bytes for a string field that is not UTF-8."""
    for field in fields:
        if isinstance(field, bytes):
            raise Malformed(f"the name {field!r} is not UTF-8")

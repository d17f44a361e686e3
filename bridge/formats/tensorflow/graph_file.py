"""A GraphDef or a SavedModel's graph as messages, whose large constants stay in the file. Nothing is run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from bridge.core import byte_codecs, limits
from bridge.core.errors import Malformed
from bridge.formats.tensorflow import protobufs
from bridge.storage.location import Location

# The fields have TF's own names, which the text format goes by. A map is a list of entries.
_SCHEMA = {
    "Dim": "int64 size 1",
    "Shape": "*Dim dim 2, bool unknown_rank 3",
    "Place": "int64 offset 1, int64 size 2",  # ours: where `tensor_content` was left
    "Tensor": "DataType dtype 1, Shape tensor_shape 2, bytes tensor_content 4, *float float_val 5, "
    "*double double_val 6, *int32 int_val 7, *bytes string_val 8, *float scomplex_val 9, *int64 int64_val 10, "
    "*bool bool_val 11, *double dcomplex_val 12, *int32 half_val 13, *uint32 uint32_val 16, *uint64 uint64_val 17, "
    "bytes float8_val 18, Place place 7357",
    "Named": "string name 1",
    "Values": "*bytes s 2, *int64 i 3, *float f 4, *Shape shape 7, *Named func 9",
    "Value": "Values list 1, bytes s 2, int64 i 3, float f 4, bool b 5, DataType type 6, "
    "Shape shape 7, Tensor tensor 8, Named func 10",
    "Attribute": "string key 1, Value value 2",
    "Node": "string name 1, string op 2, *string input 3, *Attribute attr 5",
    "Signature": "string name 1, *Named input_arg 2, *Named output_arg 3",
    "Result": "string key 1, string value 2",
    "Function": "Signature signature 1, *Node node_def 3, *Result ret 4, *Attribute attr 5",
    "Library": "*Function function 1",
    "GraphDef": "*Node node 1, Library library 2",
    "Output": "string key 1, Named value 2",
    "SignatureDef": "*Output outputs 2",
    "SignatureEntry": "string key 1, SignatureDef value 2",
    "Asset": "Named tensor_info 1, string filename 2",
    "Any": "bytes value 2, Asset asset 7357",  # the second is ours, for what the text format spells out
    "AnyList": "*Any value 1",
    "Collection": "AnyList any_list 5",
    "CollectionEntry": "string key 1, Collection value 2",
    "Edge": "int32 node_id 1, string local_name 2",
    "SavedAsset": "int32 asset_file_def_index 1",
    "SavedFunction": "*string concrete_functions 1",
    "SavedVariable": "Shape shape 2, bool trainable 3, string name 6",
    "SavedBare": "string concrete_function_name 1",
    "SavedConstant": "string operation 1",
    "SavedUser": "string metadata 3",
    "Object": "*Edge children 1, SavedUser user_object 4, SavedAsset asset 5, SavedFunction function 6, "
    "SavedVariable variable 7, SavedBare bare_concrete_function 8, SavedConstant constant 9",
    "Concrete": "*int32 bound_inputs 2",
    "ConcreteEntry": "string key 1, Concrete value 2",
    "Objects": "*Object nodes 1, *ConcreteEntry concrete_functions 2",
    "MetaGraph": "GraphDef graph_def 2, *CollectionEntry collection_def 4, *SignatureEntry signature_def 5, "
    "*Asset asset_file_def 6, Objects object_graph_def 7",
    "SavedModel": "*MetaGraph meta_graphs 2",
}
_SPELLINGS = {"float32": "float", "float64": "double", "float16": "half"}
_TYPES = {"invalid": 0, "resource": 20} | {_SPELLINGS.get(name, name): n for n, name in protobufs.DTYPES.items()}
_DATA_TYPES = {f"DT_{name.upper()}": number for name, number in _TYPES.items()}
_DATA_TYPES |= {f"{name}_REF": number + 100 for name, number in _DATA_TYPES.items()}
_CLASSES = protobufs.declare("bridge_graph", _SCHEMA, {"DataType": _DATA_TYPES})
GraphDef = _CLASSES["GraphDef"]
MetaGraphDef = _CLASSES["MetaGraph"]
SavedModelDef = _CLASSES["SavedModel"]

LARGE = 4096  # bytes; a smaller field is parsed whole
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_PLACE = 7357


class GraphFile(NamedTuple):
    """A parsed graph. `outline` is its bytes without the large constants, to search for what it has."""

    file: Location
    message: Any
    outline: bytes


def read(file: Location, message: Any) -> GraphFile:
    size = file.size() or 0
    head = file.head()
    file.refuse_pointer(head)
    if is_text(head):
        parsed = _from_text(file.read(), message)
        return GraphFile(file, parsed, parsed.SerializeToString())
    with file.open() as stream:
        outline = _outline(stream, size, message.DESCRIPTOR, file)
    return GraphFile(file, protobufs.parse(message, outline), outline)


def is_text(head: bytes) -> bool:
    """Whether a graph's file is in protobuf's text format. In binary, a tag soon follows the first name."""
    return bool(re.match(rb"\s*(#|\w+ ?[{:])", head)) and head.isascii() and b"\x12" not in head


def _from_text(text: bytes, message: Any) -> Any:
    from google.protobuf import text_format

    text = text.replace(b"[type.googleapis.com/tensorflow.AssetFileDef]", b"asset")
    try:
        return text_format.Parse(text, message(), allow_unknown_extension=True, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError, ValueError) as error:
        raise Malformed(f"its text does not parse as a graph ({error})") from error


class _WireField(NamedTuple):
    """A field in protobuf's wire format: where it starts, and where its content starts and ends."""

    number: int
    start: int
    content: int
    end: int


def _outline(stream: BinaryIO, end: int, descriptor: Any, file: Location) -> bytes:
    """The message from the stream's position to `end`. Of its large fields, only messages and strings are read."""
    kept = bytearray()
    for field in _fields(stream, end):
        declared = descriptor.fields_by_number.get(field.number)
        size = field.end - field.content
        if declared is None:
            continue
        if size >= LARGE and declared.message_type is not None:
            stream.seek(field.content)
            kept += _sized(field.number, _outline(stream, field.end, declared.message_type, file))
        elif size >= LARGE and declared.name == "tensor_content":
            kept += _sized(_PLACE, _CLASSES["Place"](offset=field.content, size=size).SerializeToString())
        else:
            limits.check(len(kept) + size, limits.METADATA_BYTES, "the size of the graph", file)
            stream.seek(field.start)
            kept += stream.read(field.end - field.start)
    return bytes(kept)


def _fields(stream: BinaryIO, end: int) -> Iterator[_WireField]:
    start = stream.tell()
    while start < end:
        stream.seek(start)
        cursor = byte_codecs.Cursor(stream.read(20))
        number, wire_type = divmod(cursor.varint(), 8)
        if wire_type == _SIZED:
            size = cursor.varint()
        elif wire_type == _VARINT:
            cursor.varint()
            size = 0
        elif wire_type in (_FIXED_32, _FIXED_64):
            size = 4 if wire_type == _FIXED_32 else 8
        else:
            raise Malformed("it is not a protocol buffer")
        content = start + cursor.at
        if content + size > end or not number:
            raise Malformed("its graph is cut short")
        yield _WireField(number, start, content, content + size)
        start = content + size


def _sized(number: int, content: bytes) -> bytes:
    return byte_codecs.varints([number * 8 + _SIZED, len(content)]) + content


def attribute(node: Any, name: str) -> Any:
    """An empty value if the node has none of that name."""
    return next((entry.value for entry in node.attr if entry.key == name), _CLASSES["Value"]())


def assets(meta: Any) -> list[tuple[str, str]]:
    """Each of a graph's files in `assets/`, after the node for its path. TF1 has a collection of them."""
    found = list(meta.asset_file_def)
    for collection in meta.collection_def:
        if collection.key == "saved_model_assets":
            for item in collection.value.any_list.value:
                found.append(item.asset if item.HasField("asset") else protobufs.parse(_CLASSES["Asset"], item.value))
    return [(str(asset.tensor_info.name).partition(":")[0], os.fsdecode(asset.filename)) for asset in found]

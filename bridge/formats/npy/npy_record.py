"""One .npy record: its header both ways, and a source for the values that follow it."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from bridge.core import dtypes, limits
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.regions import Region, Shape
from bridge.core.sources import Decoded, Link, Source, objects, packed
from bridge.core.tensor import Kind
from bridge.formats import unreadable
from bridge.formats.foreign import PICKLE_ADVICE
from bridge.formats.npy import MAGIC
from bridge.formats.schema import conforming
from bridge.reads import views

_LONGEST_HEADER = 1 << 16
_CODES = {
    "bool": "b1", "int8": "i1", "int16": "i2", "int32": "i4", "int64": "i8", "uint8": "u1", "uint16": "u2",
    "uint32": "u4", "uint64": "u8", "float16": "f2", "float32": "f4", "float64": "f8", "complex64": "c8",
    "complex128": "c16", "bfloat16": "V2",
}  # fmt: skip
_DTYPES = {code: name for name, code in _CODES.items()} | {"f1": "float8_e5m2"}  # as NumPy writes that one
_SIMPLE = re.compile(r"[<>|=]?(?P<kind>[biufcSUVMm])(?P<size>[1-9]\d{0,9})(\[\w+\])?", re.ASCII)


@dataclass(frozen=True)
class Header:
    """What the start of an .npy record says of its array."""

    length: int  # in bytes; the values follow
    descr: str
    is_fortran: bool
    shape: Shape

    @property
    def code(self) -> str:
        return self.descr.lstrip("<>|=")

    @property
    def is_pickle(self) -> bool:
        return self.code.startswith("O")

    @property
    def nbytes(self) -> int | None:
        """None for a pickle, or a structured dtype."""
        if self.descr in dtypes.EXTENDED:
            return prod(self.shape) * dtypes.ITEMSIZE[self.descr]
        if simple := _SIMPLE.fullmatch(self.descr):
            return prod(self.shape) * int(simple["size"]) * (4 if simple["kind"] == "U" else 1)
        return None


def read_header(read: Callable[[int], bytes]) -> Header:
    start = read(8)
    if len(start) < 8 or not start.startswith(MAGIC) or start[6] not in (1, 2, 3):
        raise Malformed("an array does not start with a .npy header")
    width = 2 if start[6] == 1 else 4
    size = int.from_bytes(read(width), "little")
    if size > _LONGEST_HEADER or len(data := read(size)) < size:
        raise Malformed("an array's header is truncated or overlong")
    text = data.decode("utf-8" if start[6] == 3 else "latin-1")
    try:
        fields = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text))  # Python 2 wrote a dimension as 3L
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise Malformed("an array's header does not parse") from error
    conforming(fields, {"descr": (str, list), "fortran_order": bool, "shape": tuple}, "an array's header")
    return Header(
        8 + width + size, str(fields["descr"]), fields["fortran_order"], limits.checked_shape(fields["shape"])
    )


def source_of(header: Header, stored: Callable[[Shape, str], Source], file: object, key: str) -> Source:
    """`stored` presents the bytes after the header as a little-endian, C-order array of a given shape and dtype."""
    shape = header.shape[::-1] if header.is_fortran else header.shape
    dtype = header.descr if header.descr in dtypes.EXTENDED else _DTYPES.get(header.code)
    if header.is_pickle:
        return unreadable.unsupported(file, key, f"is a pickle, {PICKLE_ADVICE}", header.shape)
    if header.code == "V1":
        cause = "has a one-byte dtype such as float8 or int4, and NumPy did not record which"
        return unreadable.unsupported(file, key, cause, header.shape)
    if header.nbytes is None or (dtype is None and header.code[0] not in "SU"):
        return unreadable.of_unknown_dtype(file, key, header.descr, header.shape)
    if dtype is None:
        limits.check(header.nbytes, limits.METADATA_BYTES, f"the size of the strings in {key!r}", file)
        return _Strings(stored((header.nbytes,), "uint8"), header)
    source = stored(shape, dtype)
    if header.descr.startswith(">"):
        source = _Swapped([source], shape)
    return views.Transposed(source, range(len(shape))[::-1]) if header.is_fortran else source


def kind_of(source: Source) -> Kind:
    is_text = isinstance(source, _Strings) and source.header.code.startswith("U")
    return Kind.STR if is_text and not source.shape else Kind.ARRAY


def header_for(descr: str, shape: Shape) -> bytes:
    text = repr({"descr": descr, "fortran_order": False, "shape": tuple(shape)}).encode()
    text += b" " * (-(len(MAGIC) + 5 + len(text)) % 64) + b"\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text


def descr_of(dtype: str) -> str | None:
    """NumPy has no code for float8 and the like, but knows their names once ml_dtypes is imported."""
    if dtype in _CODES:
        return ("|" if dtypes.ITEMSIZE[dtype] == 1 else "<") + _CODES[dtype]
    return dtype if dtype in dtypes.EXTENDED else None


class _Swapped(views.View):
    def forward(self, region: Region) -> Sequence[Link]:
        return [Link(self.inner, region, convert=lambda values: values.byteswap())]


class _Strings(Decoded):
    """Fixed-width bytes or text. Their size without the padding takes a read, so damage shows when this is made."""

    def __init__(self, raw: Source, header: Header) -> None:
        self.raw, self.header = raw, header
        self.shape, self.dtype, self.checksummed = header.shape, "string", raw.checksummed
        self.size = len(packed(self)[0])

    @property
    def nbytes(self) -> int:
        return self.size

    def decode(self) -> np.ndarray:
        data = self.raw.read().tobytes()
        header = self.header
        width = len(data) // max(1, prod(self.shape))
        items = [data[n * width : (n + 1) * width] for n in range(prod(self.shape))]
        if header.code.startswith("U"):
            encoding = "utf-32-be" if header.descr.startswith(">") else "utf-32-le"
            items = [item.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass") for item in items]
        flat = objects([item.rstrip(b"\0") for item in items], (len(items),))
        return flat.reshape(self.shape, order="F" if header.is_fortran else "C")

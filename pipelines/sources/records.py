"""Decodes the records of other people's LMDBs: pickle, msgpack, legacy pyarrow and Caffe."""

import struct
from functools import cache
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ..ppm import to_ppm
from ..storage import check_size
from . import plain_pickle
from .extras import need
from .pickle_limits import MAX_VALUE_COUNT

# The first byte tells the serialisers apart. msgpack's are those of arrays and non-empty maps.
_PICKLE = b"\x80(]"
_MSGPACK = bytes([*range(0x81, 0xA0), *range(0xDC, 0xE0)])
_DATUM = b"\x08\x22"
_ARROW = b"\0"
# By type code: the size of the length field (bin, ext, str, array, map), and of the fixed payload.
_MSGPACK_LENGTH_BYTES = {
    **dict(enumerate((1, 2, 4, 1, 2, 4), 0xC4)),
    **dict(enumerate((1, 2, 4, 2, 4, 2, 4), 0xD9)),
}
_MSGPACK_FIXED_BYTES = dict(
    enumerate((1, 1, 1, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17), 0xC7)
)
_LABEL_TYPES = int | float | str | bytes | None


class Record(NamedTuple):
    images: list[bytes]
    """An image file, or one for each frame of a video."""
    label: str
    is_video: bool = False


def read_record(data: bytes) -> Record:
    """Read a Datum, `(image, label)` or `(count, frame, ..., label)`. Raise ValueError if not."""
    if data and data[0] in _DATUM:
        return _read_datum(data)
    fields = deserialise(data)
    if not isinstance(fields, list | tuple) or len(fields) < 2:
        raise ValueError("it is neither (image, label) nor (count, frames, label)")
    first, *frames, label = fields
    if not isinstance(first, int):
        image = bytes(_get_image_buffer(first))
        if frames:
            raise ValueError(f"it has {len(fields) - 1} fields after its image, expected one label")
        return Record([image], _label(label))
    if first != len(frames):
        raise ValueError("it is neither (image, label) nor (count, frames, label)")
    buffers = [_get_image_buffer(frame) for frame in frames]
    check_size(sum(map(len, buffers)))  # A pickle can refer to one frame many times.
    return Record([bytes(buffer) for buffer in buffers], _label(label), is_video=True)


def deserialise(data: bytes, max_value_count: int = MAX_VALUE_COUNT) -> Any:
    if not data:
        raise ValueError("it is empty")
    if data[0] in _PICKLE:
        return plain_pickle.loads(data, max_value_count)
    if data[0] in _MSGPACK:
        return _read_msgpack(data, max_value_count)
    if data[0] in _ARROW:
        return _read_arrow(data, max_value_count)
    raise ValueError("it is not pickle, msgpack, pyarrow or a Caffe Datum")


def _read_msgpack(data: bytes, max_value_count: int) -> Any:
    max_length = min(len(data), max_value_count)
    try:
        # Each value takes at least one byte, so a short record needs no count.
        if len(data) > max_value_count:
            _validate_msgpack_value_count(data, max_value_count)
        return msgpack.unpackb(data, raw=True, max_array_len=max_length, max_map_len=max_length)
    except ValueError as error:
        raise ValueError(f"its msgpack is refused: {str(error) or type(error).__name__}") from None


def _validate_msgpack_value_count(data: bytes, max_value_count: int) -> None:
    """Count from the headers, since msgpack's hooks see a container only once it is complete."""
    position, pending_count, value_count = 0, 1, 0
    while pending_count and position < len(data):
        code = data[position]
        position += 1
        length = 0
        if 0x80 <= code < 0xC0:  # A map, an array or a string, with the length in its code.
            length = code & (0x0F if code < 0xA0 else 0x1F)
        elif width := _MSGPACK_LENGTH_BYTES.get(code):
            length = int.from_bytes(data[position : position + width], "big")
            position += width
        pending_count -= 1
        is_map = 0x80 <= code < 0x90 or code in (0xDE, 0xDF)
        if is_map or 0x90 <= code < 0xA0 or code in (0xDC, 0xDD):
            pending_count += 2 * length if is_map else length
            if (value_count := value_count + length) > max_value_count:
                raise ValueError(f"it has more than {max_value_count:,} values")
        else:
            position += length + _MSGPACK_FIXED_BYTES.get(code, 0)


def _get_image_buffer(value: Any) -> bytes | bytearray | memoryview:
    if isinstance(value, bytes):
        return value
    value = plain_pickle.unwrap(value)
    if isinstance(value, dict):  # From msgpack-numpy.
        shape = value.get(b"shape", ())
        if isinstance(shape, list | tuple) and len(shape) <= 1:
            value = value.get(b"data", value.get("data"))
    if isinstance(value, np.ndarray) and value.squeeze().ndim == 1 and value.itemsize == 1:
        return value.reshape(-1).data
    if not isinstance(value, bytes | bytearray):
        raise ValueError(
            "its image is not an image file's bytes. Bare arrays are not read, "
            "since they do not say whether they are RGB or BGR"
        )
    return value


def _label(value: Any) -> str:
    if not isinstance(value, _LABEL_TYPES):
        raise ValueError("its label is neither one number nor one name")
    return "" if value is None else str(plain_pickle.as_text(value))  # type: ignore[arg-type]


def _read_arrow(data: bytes, max_value_count: int) -> Any:
    """`pyarrow.serialize` wrote counts of attached arrays, then an IPC stream with one value."""
    arrow = need("pyarrow", "an LMDB that pyarrow wrote")
    start = 8
    while start < 64 and data[start : start + 8] == bytes(8):  # Releases write different counts.
        start += 8
    if any(data[:start]) or data[start : start + 4] in (struct.pack("<i", n) for n in range(1, 9)):
        raise ValueError("it holds bare arrays, and only image files' bytes are read")
    try:
        batch = arrow.ipc.open_stream(arrow.py_buffer(data)[start:]).read_next_batch()
        batch.validate()
        if _count_arrow_values(arrow, batch.column(0)) > max_value_count:
            raise ValueError(f"its pyarrow stream has more than {max_value_count:,} values")
        batch.validate(full=True)
        return batch.column(0)[0].as_py()
    except (arrow.ArrowException, OSError, StopIteration, LookupError, OverflowError) as error:
        raise ValueError(f"its pyarrow stream is damaged: {error}") from None


def _count_arrow_values(arrow: Any, array: Any) -> int:
    """An array of nulls has no buffer, so the size of the stream does not limit its length."""
    if isinstance(array, arrow.StructArray | arrow.UnionArray):
        children = [array.field(index) for index in range(array.type.num_fields)]
    else:
        children = [array.values] if array.type.num_fields else []
    return len(array) + sum(_count_arrow_values(arrow, child) for child in children)


def _read_datum(data: bytes) -> Record:
    from google.protobuf.message import DecodeError

    try:
        datum = _datum_type().FromString(data)
    except DecodeError:
        raise ValueError("its Caffe Datum is damaged") from None
    if len(datum.label) > 1:
        raise ValueError(f"its Caffe Datum has {len(datum.label)} labels, expected one")
    if datum.float_data:
        raise ValueError("its Caffe Datum has float_data, and only data and label are read")
    label = str(datum.label[0]) if datum.label else ""
    if datum.encoded:
        return Record([datum.data], label)
    shape = (datum.channels, datum.height, datum.width)
    if shape[0] not in (1, 3) or min(shape) < 1 or len(datum.data) != np.prod(shape, dtype=object):
        raise ValueError("its Caffe Datum is not an 8-bit image of one or three channels")
    planes = np.frombuffer(datum.data, np.uint8).reshape(shape)
    # Caffe has OpenCV's order: blue, green, red.
    return Record([to_ppm(np.stack([planes[-1], planes[shape[0] // 2], planes[0]], -1))], label)


@cache
def _datum_type() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="datum.proto")
    message, kinds = file.message_type.add(name="Datum"), descriptor_pb2.FieldDescriptorProto
    for name, number, kind in (
        ("channels", 1, kinds.TYPE_INT32),
        ("height", 2, kinds.TYPE_INT32),
        ("width", 3, kinds.TYPE_INT32),
        ("data", 4, kinds.TYPE_BYTES),
        ("label", 5, kinds.TYPE_INT32),
        ("float_data", 6, kinds.TYPE_FLOAT),
        ("encoded", 7, kinds.TYPE_BOOL),
    ):
        # Multi-label forks of Caffe repeat `label`. An optional field would keep only the last.
        label = kinds.LABEL_REPEATED if name in ("label", "float_data") else kinds.LABEL_OPTIONAL
        message.field.add(name=name, number=number, type=kind, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))

"""Unpickles plain values and numeric arrays. No code that a pickle names is imported or run."""

import io
import pickle
import re
from typing import Any

import numpy as np

from .pickle_limits import MAX_VALUE_COUNT, validate_pickle


class PickledArray:
    """Stands in for an array, whose own unpickling would trust the state that it is given."""

    values: np.ndarray

    def __init__(self, *ignored: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C")


class _Dtype:
    def __init__(self, code: str | bytes, *ignored: object) -> None:
        self.code = as_text(code[:16])

    def __setstate__(self, state: tuple) -> None:
        self.code = as_text(state[1][:1]) + self.code[:16]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            # Python 3 writes bytes this way in protocols 0 to 2. The cache prevents a memoized
            # string from being copied once per reference.
            cache = vars(self).setdefault("encoded_strings", {})
            return lambda text, encoding: _encode_latin1(text, cache)
        try:
            return _STAND_INS[module.partition(".")[0].replace("__builtin__", "builtins"), name]
        except KeyError:
            raise ValueError(f"it names {module}.{name}, and only plain data is read") from None


def loads(data: bytes, max_value_count: int = MAX_VALUE_COUNT) -> Any:
    """Python 2's strings come back as bytes. Pass what may be an array to `unwrap`."""
    try:
        validate_pickle(data, max_value_count)
        return _Unpickler(io.BytesIO(data), encoding="bytes").load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"its pickle is refused: {str(error) or type(error).__name__}") from None


def _encode_latin1(text: str, cache: dict[str, bytes]) -> bytes:
    if not isinstance(text, str) or text not in cache:
        cache[text] = str.encode(text, "latin1")
    return cache[text]


def unwrap(value: Any) -> Any:
    return getattr(value, "values", None) if isinstance(value, PickledArray) else value


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if not re.fullmatch(r"[<>|=]?[iuf][1248]", dtype.code):
        raise ValueError(f"it holds an array of {dtype.code!r}, and only numbers are read")
    return np.frombuffer(data, dtype.code).reshape(shape, order=order)


def as_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


_STAND_INS = {
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "bytearray"): lambda data=b"": bytes.__bytes__(data),
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,
    ("numpy", "_reconstruct"): PickledArray,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda dtype, data: _from_buffer(data, dtype, (), "C").item(),
}

"""Rejects pickles on which the unpickler would need unbounded memory, time or stack.

The unpickler allocates by declared lengths and memo indices, and hashes tuples recursively. One
pass over the opcodes finds these cases. It is compiled, since it runs for every sample.
"""

import pickle
import pickletools
from typing import Any

import numba
import numpy as np

MAX_VALUE_COUNT = 1_000_000

_VALID, _MALFORMED, _TOO_MANY_VALUES, _HASHES_TUPLE = range(4)
_INVALID, _PLAIN, _TUPLE, _MARK, _PUT, _GET, _SET_ITEMS, _FRAME, _STOP, _UPDATE = range(10)
_LINE, _TWO_LINES, _TO_MARK = -1, -2, -1
_MEMOIZE = pickle.MEMOIZE[0]
_ACTIONS = {
    _TUPLE: "TUPLE TUPLE1 TUPLE2 TUPLE3",
    _MARK: "MARK",
    _PUT: "PUT BINPUT LONG_BINPUT MEMOIZE",
    _GET: "GET BINGET LONG_BINGET",
    _SET_ITEMS: "DICT SETITEM SETITEMS",
    _FRAME: "FRAME",
    _STOP: "STOP",
    _UPDATE: "APPEND APPENDS BUILD READONLY_BUFFER",
    # Only sets and recursive tuples need these.
    _INVALID: "EMPTY_SET ADDITEMS FROZENSET DUP POP POP_MARK",
}
_PREFIX_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def _build_opcode_table() -> np.ndarray:
    """By opcode: action, argument size, whether that is a length prefix, pops and pushes."""
    actions = {name: action for action, names in _ACTIONS.items() for name in names.split()}
    table = np.zeros((256, 5), np.int64)
    for opcode in pickletools.opcodes:
        action, size = actions.get(opcode.name, _PLAIN), opcode.arg.n if opcode.arg else 0
        has_prefix = size in _PREFIX_SIZES
        size = _TWO_LINES if opcode.name in ("GLOBAL", "INST") else _PREFIX_SIZES.get(size, size)
        pops, pushes = len(opcode.stack_before), len(opcode.stack_after)
        if action in (_UPDATE, _SET_ITEMS, _PUT) and pops and opcode.name != "DICT":
            pops, pushes = pops - 1, 0  # The target stays on the stack.
        if pickletools.markobject in opcode.stack_before:
            pops = _TO_MARK
        table[ord(opcode.code)] = action, size, has_prefix, pops, pushes
    return table


_OPCODES = _build_opcode_table()


def validate_pickle(data: bytes, max_value_count: int) -> None:
    status, offset = _scan_opcodes(data, max_value_count)
    if status == _MALFORMED:
        raise ValueError(f"it is truncated, or has an invalid or unsupported opcode at {offset}")
    if status == _TOO_MANY_VALUES:
        raise ValueError(f"it has more than {max_value_count:,} values")
    if status == _HASHES_TUPLE:
        raise ValueError("it has a tuple as a dictionary key")


@numba.njit(cache=True)
def _scan_opcodes(data: bytes, max_value_count: int) -> tuple[int, int]:
    """Return a status and its offset. The stack and the memo hold the action of each value."""
    stack, memo = [_MARK], [_PLAIN][:0]
    position = value_count = put_count = 0
    while position < len(data):
        start, code = position, data[position]
        action, size, has_prefix, pops, pushes = _OPCODES[code]
        position += 1
        argument: Any = 0
        if size >= 0:
            if size > len(data) - position:
                break
            for index in range(size):
                argument |= np.int64(data[position + index]) << 8 * index
            position += size
        for _ in range(-size):
            while position < len(data) and data[position] != 10:
                is_digit = 48 <= data[position] <= 57 and 0 <= argument < 1 << 32
                argument = argument * 10 + data[position] - 48 if is_digit else -1
                position += 1
            position += 1
        if has_prefix or action == _FRAME:
            if not 0 <= argument <= len(data) - position:
                break
            position += argument * has_prefix
        if action == _INVALID:
            return _MALFORMED, start
        if action == _STOP:
            return _VALID, start
        if action == _PUT:
            # Writers number the memo consecutively, from 0 or (Python 2) from 1.
            argument = put_count if code == _MEMOIZE else argument
            if put_count == 0 and argument == 1:
                memo.append(_PLAIN)
            if argument != len(memo) or put_count > value_count:
                return _MALFORMED, start
            put_count += 1
            memo.append(stack[-1])
            continue
        pop_count = 0
        while pop_count != pops and stack[-1] != _MARK:
            pop_count += 1
            if stack.pop() == _TUPLE and action == _SET_ITEMS and pop_count % 2 == 0:
                return _HASHES_TUPLE, start
        if pops == _TO_MARK and len(stack) > 1:
            stack.pop()
        if action == _GET:
            if not 0 <= argument < len(memo):
                return _MALFORMED, start
            action = _TUPLE if memo[argument] == _TUPLE else _PLAIN
        if pushes:
            stack.append(action)
            if (value_count := value_count + 1) > max_value_count:
                return _TOO_MANY_VALUES, start
    return _MALFORMED, len(data)

"""Launch parameters, which differ between a GPU and Triton's interpreter."""

import triton

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
_MAX_INTERPRETER_BLOCK_SIZE = 1 << 14


def choose_block_size(gpu_size: int, element_count: int) -> int:
    """Return the elements per program. The interpreter's cost is per operation, so it gets more."""
    if not IS_INTERPRETED:
        return gpu_size
    return min(triton.next_power_of_2(max(element_count, 2)), _MAX_INTERPRETER_BLOCK_SIZE)

import heapq

import numpy as np
import pytest

from headrace.pipelines.jpeg.entropy import has_short_suffixes
from headrace.pipelines.jpeg.scan_encoder import build_optimal_table


def list_codes(counts):
    """Return the canonical codes as bit strings, or None if the table is overfull."""
    codes, code = [], 0
    for length, count in enumerate(counts.tolist(), 1):
        codes += [f"{value:0{length}b}" for value in range(code, code + count)]
        if code + count > 1 << length:
            return None
        code = 2 * (code + count)
    return codes


def test_has_short_suffixes_matches_enumerated_codes():
    rng, accepted_count = np.random.default_rng(0), 0
    for _ in range(3000):
        counts = np.zeros(16, np.uint8)
        free_codes = 1
        for index in range(rng.integers(1, 17)):
            free_codes = max(2 * free_codes, 0)
            counts[index] = count = min(rng.integers(free_codes + 1) + (rng.random() < 0.02), 255)
            free_codes -= count
        codes = list_codes(counts)
        expected = codes is not None and all(1 <= len(code.lstrip("1")) <= 8 for code in codes)
        assert has_short_suffixes(counts) == expected
        accepted_count += expected
    assert 300 < accepted_count < 2700


def test_has_short_suffixes_accepts_seven_bits_and_rejects_eight():
    single_codes = np.eye(16, dtype=np.uint8)
    assert has_short_suffixes(single_codes[7]) and not has_short_suffixes(single_codes[8])


def compute_huffman_cost(weights):
    heap, cost = sorted(weights), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, merged)
        cost += merged
    return cost


@pytest.mark.parametrize("max_exponent", [0, 6, 30])
def test_generated_tables_are_optimal_and_have_short_suffixes(max_exponent):
    rng = np.random.default_rng(max_exponent)
    for symbol_count in range(1, 163):
        frequencies = np.zeros(256, np.int64)
        symbols = rng.choice(256, symbol_count, replace=False)
        frequencies[symbols] = 2 ** rng.uniform(0, max_exponent, symbol_count)
        counts, table_symbols = np.split(
            np.frombuffer(build_optimal_table(frequencies), "u1"), [16]
        )
        assert has_short_suffixes(counts) and sorted(table_symbols) == sorted(symbols)
        cost = frequencies[table_symbols] @ [len(code) for code in list_codes(counts)]
        # The unconstrained code is shorter only where the 16-bit limit applies.
        tolerance = 0.01 if counts[15] else 0
        assert cost <= (1 + tolerance) * compute_huffman_cost([0, *frequencies[symbols]])

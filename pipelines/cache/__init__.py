"""Caches of decoded pixels. Each gives exactly the batches that decoding would."""

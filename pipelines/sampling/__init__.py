"""Random numbers for the samples of a batch."""

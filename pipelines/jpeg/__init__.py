"""JPEG, rewritten losslessly so that any rectangle of it can be decoded alone."""

"""The error that users see when their data or loader settings are at fault."""


class DataError(ValueError):
    """Its message is complete in itself: it names the file or setting, and the cause."""


class SourceChangedError(DataError):
    """A source's file changed after it was indexed. `skip_bad` does not apply to this error."""


SAMPLE_ERRORS = (ValueError, OSError)
"""What reading or decoding one sample raises when that sample is at fault."""


def bad_sample(name: str, cause: Exception) -> DataError:
    return DataError(f"cannot read {name}: {getattr(cause, 'strerror', None) or cause}")


class TransformError(Exception):
    """The user's transform is at fault, so that no file is blamed or skipped for it."""


class Unsuited(DataError):
    """A fast path does not work for this data or machine. A loader that chose it takes another."""


def escape_unprintable(text: str) -> str:
    """Escape control characters, which in a file name could forge lines or control a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

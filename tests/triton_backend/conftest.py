from dataclasses import replace

import pytest
from triton.runtime.interpreter import interpreter_builder


@pytest.fixture(autouse=True)
def skip_overflow_checks(monkeypatch):
    """Outside debug mode the interpreter discards their results, and they take half of its time."""
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)

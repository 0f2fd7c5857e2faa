import logging
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from headrace.engine.errors import RunError
from headrace.engine.journal import Journal
from headrace.tools import train

LINE = {"phase": "train", "step": 3, "loss": 0.5}
FORGED_NAME = "x\nFinished.\x1b[2J\u2028"


def read_records(directory):
    [path] = directory.glob("events.out.tfevents.*")
    content, records = path.read_bytes(), []
    while content:
        end = 12 + int.from_bytes(content[:8], "little")
        records.append(content[12:end])
        content = content[end + 4 :]
    return path, records


def test_events_equal_those_of_tensorboardx(tmp_path):
    pixels, values = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), torch.linspace(-2, 9, 50)
    journal = Journal(tmp_path / "actual")
    with journal.open(2, 0):
        journal.write(LINE)
        journal.show("image", pixels, 3)
        journal.histogram("values", values, 3)
    with SummaryWriter(str(tmp_path / "expected"), purge_step=3) as writer:
        writer.add_scalar("train/loss", 0.5, 3)
        writer.add_image("image", pixels, 3, dataformats="HWC")
        writer.add_histogram("values", values.numpy(), 3)

    path, records = read_records(tmp_path / "actual")
    actual, expected = (
        [Event.FromString(record) for record in each[-4:]]
        for each in (records, read_records(tmp_path / "expected")[1])
    )
    for event in actual + expected:
        event.wall_time = 0
    assert actual[:3] == expected[:3]
    assert actual[3].summary.value[0].histo.bucket == expected[3].summary.value[0].histo.bucket
    reference = RecordWriter(str(tmp_path / "framed"))
    for record in records:
        reference.write(record)
    reference.close()
    assert path.read_bytes() == (tmp_path / "framed").read_bytes()


@pytest.mark.parametrize("pattern", ["events.*", "metrics.jsonl", "log.txt"])
def test_a_full_disk_raises_an_error_that_names_the_file(tmp_path, pattern):
    journal, limits = Journal(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with journal.open(0, 0):
        journal.write(LINE, on_console=False)
        os.truncate(next(tmp_path.glob(pattern)), 1 << 30)  # Sparse, and at the size limit.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
        try:
            with pytest.raises(RunError, match=f"cannot write .*/{pattern}: File too large"):
                journal.write(LINE, on_console=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_control_characters_are_escaped_in_the_log_file(tmp_path):
    with Journal(tmp_path).open(0, 0):
        logging.getLogger("headrace.pipelines").warning("Skipping 猫%s", FORGED_NAME)
    [line] = Path(tmp_path, "log.txt").read_text(encoding="utf-8").splitlines()
    assert line.endswith(r"Skipping 猫x\nFinished.\x1b[2J\u2028")


def test_control_characters_are_escaped_in_errors():
    with pytest.raises(SystemExit) as exit_info:
        train.main(["-c", FORGED_NAME])
    assert exit_info.value.code.startswith("error: x\n  Finished.\\x1b[2J\\u2028: no such recipe")

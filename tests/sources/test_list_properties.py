"""Seeded properties of the annotation parsers."""

import csv
import io
import unicodedata
from random import Random

from sources.fuzz_annotations import create_source, run_case

from headrace.pipelines.sources.files import IMAGE_SUFFIXES
from headrace.pipelines.sources.list_files import read_list

CLASS_NAMES = ["café", "white shark", "hen, old", "猫", "o'clock", "R2-D2", "x#1"]
PATH_PARTS = ["a", "my photos", "2024", "é", "a,b", "x;y", "v1.2"]


def format_list(rows, rng):
    """Save `rows` with the csv module, in a random dialect and column order."""
    columns = {rng.choice(["path", "File Name"]): [], rng.choice(["label", "Class", "TARGET"]): []}
    for column, cells in zip(columns.values(), zip(*rows, strict=True), strict=True):
        column += cells
    has_header = rng.random() < 0.7
    if has_header:
        extras = {"id": range(len(rows)), "split": ["train"] * len(rows), "width": [7] * len(rows)}
        columns |= dict(rng.sample(list(extras.items()), rng.randint(0, 3)))
    headings = rng.sample(list(columns), len(columns)) if has_header else list(columns)
    delimiter, newline = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    text = io.StringIO()
    # Without a header, quotes are all that distinguishes a delimiter from a character of a cell.
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]) if has_header else csv.QUOTE_ALL
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    for row in [headings] * has_header + list(zip(*map(columns.get, headings), strict=True)):
        writer.writerow([*row, *[""] * rng.choice([0, 0, 2])])
        text.write(rng.choice(["", "", newline, delimiter * 2 + newline, f"# note{newline}"]))
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"]))


def test_every_dialect_gives_the_written_rows(tmp_path):
    for seed in range(500):
        rng = Random(seed)
        use_names = rng.random() < 0.5
        labels = rng.choices(CLASS_NAMES if use_names else range(1000), k=rng.randint(1, 8))
        paths = [
            "/".join(rng.choices(PATH_PARTS, k=2)) + f"{index}{rng.choice(['.jpg', '.PNG'])}"
            for index in range(len(labels))
        ]
        rows = [
            (
                path.replace("/", rng.choice("/\\")),
                unicodedata.normalize(rng.choice(["NFC", "NFD"]), str(label)),
            )
            for path, label in zip(paths, labels, strict=True)
        ]
        (tmp_path / "list.csv").write_bytes(format_list(rows, rng))
        actual_paths, numbers, classes = read_list(tmp_path / "list.csv", IMAGE_SUFFIXES)
        actual = numbers.tolist()
        if use_names:
            assert len(classes) == len(set(labels)), seed
            actual = [unicodedata.normalize("NFC", classes[number]) for number in actual]
        assert (actual_paths, actual) == (paths, labels), seed


def test_mutated_annotations_parse_or_raise_data_error(tmp_path):
    create_source(tmp_path / "source")
    for seed in range(1000):
        run_case(tmp_path / "source", seed)

"""Format version 2, compared with zlib, LMDB and a parser written from docs/packs.md."""

import json
import os
import shutil
import struct
import zlib
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import lmdb
import numpy as np
import pytest
from drawn import class_folders, epoch_of, photo, upright

from headrace.pipelines import DataError, ImageLoader
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.columns import Columns
from headrace.pipelines.packs.job import Job, run_job
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.packs.reader import Pack
from headrace.pipelines.packs.writer import PackWriter
from headrace.pipelines.sources.opening import open_images

TESTS = Path(__file__).parents[1]
FIXTURES = ["pipelines/pack", "dense/keypoints", "dense/segmentation", "video/h264", "video/jpeg"]


@pytest.fixture
def image_directory(tmp_path):
    class_folders(tmp_path / "images", 6)
    photo(9, 11).save(tmp_path / "images" / "class0" / "small.png")
    return tmp_path / "images"


@pytest.fixture
def pack_path(image_directory, tmp_path):
    pack_source(image_directory, tmp_path / "pack", workers=1)
    return tmp_path / "pack"


def read_records(pack):
    return [
        pack.record(index, part)
        for index in range(len(pack))
        for part in range(pack.count_records(index))
    ]


def read_content(path):
    """Everything that a reader can get from an image pack."""
    pack = open_images(path)
    records = pack.find_records(np.arange(len(pack)), 0)
    try:
        files = [pack.read(index) for index in range(len(pack))]
    except ValueError as error:
        assert "checksum" in str(error)
        raise DataError(error) from None  # As the loaders do, with the sample's name.
    headers = pack.read_image_headers(records).tolist()
    return files, headers, list(pack.names), pack.labels.tolist(), pack.manifest


def read_directory(content):
    size, checksum, magic = struct.unpack("<II8s", content[-16:])
    text = content[-16 - size : -16]
    assert (magic, checksum) == (b"HEADRACE", zlib.crc32(text))
    return json.loads(text)


def xor_byte(path, offset, mask):
    with (path / "data.mdb").open("r+b", buffering=0) as file:
        [value] = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([value ^ mask]), offset)


def copy_with_lmdb(path):
    (copy := path.with_name("copy")).mkdir()
    with lmdb.open(str(path), readonly=True, lock=False) as environment:
        environment.copy(str(copy), compact=True)
    return copy


def test_plain_reads_find_and_verify_every_table_and_record(pack_path):
    content = (pack_path / "data.mdb").read_bytes()
    tables = {
        name: content[offset : offset + size]
        for name, (offset, size) in read_directory(content).items()
    }
    records = [content[at : at + size] for at, size in struct.iter_unpack("<qI", tables["extents"])]
    with lmdb.open(str(pack_path), readonly=True, lock=False, max_dbs=2) as environment:
        with environment.begin(environment.open_db(b"tables", create=False)) as transaction:
            assert tables == {key.decode(): value for key, value in transaction.cursor()}
        with environment.begin(environment.open_db(b"records", create=False)) as transaction:
            assert records == [value for _, value in transaction.cursor()]
    checksums = json.loads(tables.pop("checksums"))
    assert checksums == {name: zlib.crc32(table) for name, table in tables.items()}
    assert np.frombuffer(tables["record_checksums"], "<u4").tolist() == [*map(zlib.crc32, records)]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", FIXTURES)
def test_image_headers_and_row_checksums_describe_the_records(name, version):
    pack = Pack(TESTS / f"{name}_v{version}")
    records = read_records(pack)
    headers = pack.read_image_headers(np.arange(-1, len(records) + 1)).tolist()
    assert (pack.version, headers.pop(0), headers.pop()) == (version, (0,) * 6, (0,) * 6)
    for record, header in zip(records, headers, strict=True):
        jpeg_offset = record.find(b"\xff\xd8\xff")
        if jpeg_offset < 18 or not record.endswith(b"\xff\xd9"):
            assert header == (0,) * 6
            continue
        width, height = upright(record[jpeg_offset:]).size
        head_size = jpeg_offset + int.from_bytes(record[14:18], "little")
        head_checksum = zlib.crc32(record[:head_size]) if version == 2 else 0
        assert header == (height, width, record[1], version, head_size, head_checksum)
        if version == 2:
            row_count, column_count = -(-height // record[6]), -(-width // record[7])
            lengths = np.frombuffer(record, "<u2", row_count * column_count, 18)
            row_ends = accumulate(lengths.reshape(row_count, -1).sum(1).tolist())
            expected = [zlib.crc32(record[head_size:][:end]) for end in row_ends]
            assert record[18 + lengths.nbytes : jpeg_offset] == np.array(expected, "<u4").tobytes()


def test_find_records_broadcasts_and_marks_missing_parts():
    pack = Pack(TESTS / "dense/segmentation_v2")
    assert pack.find_records([[1], [0]], [-1, 0, 1, 2]).tolist() == [[-1, 2, 3, -1], [-1, 0, 1, -1]]


@pytest.mark.parametrize("name", FIXTURES)
def test_upgrade_keeps_every_sample(name, tmp_path):
    pack_source(TESTS / f"{name}_v1", tmp_path / "pack", workers=1)
    old, new = Pack(TESTS / f"{name}_v1"), Pack(tmp_path / "pack")
    assert (new.version, new.classes, list(new.names)) == (2, old.classes, list(old.names))
    assert np.array_equal(new.labels, old.labels)
    assert new.manifest["options"].items() >= old.manifest["options"].items()
    kinds = old.read_image_headers(np.arange(len(old.extents)))["kind"]
    for kind, *records in zip(kinds, read_records(old), read_records(new), strict=True):
        if kind:
            assert records[1][:6] == b"\2" + records[0][1:6]
            records = [upright(each[each.find(b"\xff\xd8\xff") :]).tobytes() for each in records]
        assert records[0] == records[1]


def test_a_video_pack_is_not_reencoded(tmp_path):
    with pytest.raises(DataError, match="pack the original files"):
        pack_source(TESTS / "video/h264_v1", tmp_path / "pack", PackOptions(codec="jpeg"))


def test_a_flipped_byte_gives_identical_content_or_a_data_error(tmp_path):
    path = Path(shutil.copytree(TESTS / "pipelines/pack_v2", tmp_path / "pack"))
    expected, content = read_content(path), (path / "data.mdb").read_bytes()
    used = [*read_directory(content).values(), *Pack(path).extents.tolist()]
    used_offsets = {offset for start, size in used for offset in range(start, start + size)}
    rng, detected_offsets = np.random.default_rng(0), set()
    # Most of the file is zero padding, so a sample of that suffices.
    offsets = {*used_offsets, *np.flatnonzero(list(content)), *rng.integers(len(content), size=500)}
    for offset in sorted(offsets):
        xor_byte(path, offset, mask := int(rng.integers(1, 256)))
        try:
            assert read_content(path) == expected
        except DataError:
            detected_offsets.add(offset)
        xor_byte(path, offset, mask)
    assert detected_offsets <= used_offsets
    # Only the whitespace in the JSON of `checksums` can change without effect.
    assert all(content[offset] == ord(" ") for offset in used_offsets - detected_offsets)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("version", [0, 1, 3])
def test_a_corrupt_version_field_is_reported_as_damage(pack_path, copied, version):
    path = copy_with_lmdb(pack_path) if copied else pack_path
    offset = (path / "data.mdb").read_bytes().index(b'"version": 2') + len('"version": ')
    xor_byte(path, offset, 2 ^ version)
    with pytest.raises(DataError, match="damaged: the table 'manifest' does not match"):
        open_images(path)


def test_a_copy_without_its_checksums_is_not_read_as_version_1(pack_path):
    path = copy_with_lmdb(pack_path)
    with (
        lmdb.open(str(path), max_dbs=1) as environment,
        environment.begin(environment.open_db(b"tables"), write=True) as transaction,
    ):
        transaction.delete(b"checksums")
    with pytest.raises(DataError, match="no table 'checksums'"):
        open_images(path)


@pytest.mark.parametrize("copied", [False, True])
def test_the_loader_names_a_corrupt_record(pack_path, copied):
    path = copy_with_lmdb(pack_path) if copied else pack_path
    assert read_content(path) == read_content(pack_path)
    pack = Pack(path)
    offset, size = pack.get_extent(4, 0)
    xor_byte(path, offset + size - 20, 4)
    with pytest.raises(DataError, match=f"{pack.name(4)} in .*record 4 does not match"):
        epoch_of(ImageLoader(path, 4, 16, train=False, workers=0, device="cpu"))


def test_a_pack_that_is_overwritten_in_place_gives_no_other_samples(tmp_path):
    source = open_images(TESTS / "pipelines/pack_v1")
    records = [Pack(TESTS / "pipelines/pack_v2").record(0)[:-3] + bytes([i]) * 3 for i in (1, 2)]
    for name, record in zip("ab", records, strict=True):
        job = Job(source, "images", PackOptions(), lambda _, record=record: ([record], {}), 4)
        run_job(job, tmp_path / name, 1, False, False)
    pack = Pack(tmp_path / "a")
    assert pack.read_image_headers(np.arange(3))["kind"].all()
    shutil.copyfile(tmp_path / "b" / "data.mdb", tmp_path / "a" / "data.mdb")
    with pytest.raises(DataError, match=r"a/data\.mdb was replaced or modified"):
        pack.record(0)


def test_the_fingerprint_depends_only_on_the_content(image_directory, pack_path, tmp_path):
    def pack_again(source=image_directory, **options):
        pack_source(source, tmp_path / "again", overwrite=True, **options)
        return Pack(tmp_path / "again")

    expected = Pack(pack_path).fingerprint
    assert pack_again(pack_path).fingerprint == expected
    assert Pack(copy_with_lmdb(pack_path)).fingerprint == expected

    file = image_directory / "class0" / "small.png"
    original = file.read_bytes()
    file.write_bytes(b"")
    with pytest.raises(DataError):
        pack_again(workers=2)
    file.write_bytes(original)
    resumed = pack_again(workers=2)
    assert resumed.find_records(2, 0) == 6  # The repaired file was stored last.
    assert resumed.fingerprint == expected
    assert read_content(resumed.path)[:4] == read_content(pack_path)[:4]

    file.write_bytes(original + b"a")
    first = pack_again().fingerprint
    file.write_bytes(original + b"b")
    second = pack_again().fingerprint
    (image_directory / "class2").rename(image_directory / "class3")
    assert len({expected, first, second, pack_again().fingerprint}) == 4


def test_version_1_fingerprints_tell_packs_apart_and_survive_a_copy(tmp_path):
    assert len({Pack(TESTS / f"{name}_v1").fingerprint for name in FIXTURES}) == len(FIXTURES)
    path = Path(shutil.copytree(TESTS / "video/jpeg_v1", tmp_path / "pack"))
    assert Pack(copy_with_lmdb(path)).fingerprint == Pack(path).fingerprint


def test_version_1_extents_are_not_trusted_for_an_equal_transaction_id(tmp_path):
    original = Pack(TESTS / "video/jpeg_v1")
    with (
        lmdb.open(str(original.path), readonly=True, lock=False, max_dbs=2) as source,
        lmdb.open(str(tmp_path), lib_version=0, max_dbs=2) as target,
    ):
        for name in (b"tables", b"records"):
            with source.begin(source.open_db(name, create=False)) as transaction:
                items = list(transaction.cursor())
            with target.begin(write=True) as transaction:
                transaction.cursor(target.open_db(name, transaction)).putmulti(items)
        while target.info()["last_txnid"] < original.manifest["transaction"]:
            with target.begin(write=True) as transaction:
                transaction.put(b"padding", os.urandom(8))
        assert target.info()["last_txnid"] == original.manifest["transaction"]
    assert read_records(Pack(tmp_path)) == read_records(original)


@pytest.mark.parametrize("has_journal", [False, True])
def test_an_unfinished_version_1_pack_is_started_over(image_directory, pack_path, has_journal):
    (path := pack_path.with_name("unfinished")).mkdir()
    shutil.copy(TESTS / "pipelines/pack_v1/data.mdb", path / "partial.mdb")
    if not has_journal:  # As after an interruption within the first long video.
        with lmdb.open(str(path / "partial.mdb"), subdir=False, lock=False, max_dbs=1) as partial:
            journal = partial.open_db(b"journal")
            with partial.begin(write=True) as transaction:
                transaction.drop(journal, delete=False)
    pack_source(image_directory, path)
    assert read_content(path) == read_content(pack_path)
    assert len(Pack(path).extents) == 7


def test_records_of_an_interrupted_sample_change_no_content(image_directory, pack_path):
    def generate_records():
        yield from [bytes(65 << 20), b"not committed"]
        raise KeyboardInterrupt

    path = pack_path.with_name("interrupted")
    with closing(PackWriter(path, overwrite=False)) as writer, pytest.raises(KeyboardInterrupt):
        writer.add("video", "", generate_records(), {})
    pack_source(image_directory, path)
    assert len(Pack(path).extents) == 8
    assert read_content(path) == read_content(pack_path)


def test_a_pack_that_was_not_renamed_is_finished_again(image_directory, pack_path):
    expected = read_content(pack_path)
    (pack_path / "data.mdb").rename(pack_path / "partial.mdb")
    pack_source(image_directory, pack_path)
    assert read_content(pack_path) == expected


def test_columns_round_trip_without_skipped_samples(image_directory, pack_path, tmp_path):
    source = open_images(image_directory)
    targets = {"age": np.linspace(0, 1, 7, dtype=np.float32), "tags": np.eye(7, 3, dtype=bool)}
    captions = ["", "skipped", "é 猫", "a\0b", "two\nlines", "x" * 5000, "last"]

    def encode(index):
        if index == 1:
            raise ValueError("it is unreadable")
        return [b"\0" + source.read(index)], {}

    job = Job(source, "images", PackOptions(), encode, 4, columns=Columns(targets, {"é": captions}))
    run_job(job, tmp_path / "columns", 1, False, skip_bad=True)
    pack_source(tmp_path / "columns", tmp_path / "repacked")
    for columns in (Pack(tmp_path / name).columns for name in ("columns", "repacked")):
        assert list(columns.fields["é"]) == captions[:1] + captions[2:]
        assert list(columns.targets) == ["age", "tags"]
        for name, values in targets.items():
            np.testing.assert_array_equal(
                columns.targets[name], np.delete(values, 1, 0), strict=True
            )
    assert Pack(pack_path).columns == Pack(TESTS / "pipelines/pack_v1").columns == Columns()

    for values, message in ((np.zeros(6), "6 rows, expected 7"), (np.full(7, "a"), "non-numeric")):
        with pytest.raises(DataError, match=message):
            run_job(replace(job, columns=Columns({"age": values})), tmp_path / "x", 1, False, True)

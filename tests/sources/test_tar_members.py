"""Unusual and damaged tar files, compared with GNU tar and the webdataset library."""

import gzip
import json
import subprocess
import tarfile

import pytest
from sources import stores
from sources.stores import SYNSETS, tar_bytes, write_files, write_tar

from headrace.pipelines import DataError
from headrace.pipelines.sources import extents
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.sources.shards import find_shards


def read_samples(path, **options):
    source = open_images(path, in_order=True, **options)
    return [(source.name(i), source.labels[i], source.read(i)) for i in range(len(source))]


def run_tar(directory, *arguments):
    subprocess.run(["tar", *arguments], cwd=directory, check=True)


def make_header(name, kind=tarfile.REGTYPE, size=0):
    header = tarfile.TarInfo(name)
    header.type, header.size = kind, size
    return header.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("padding", ["record", "none"])
def test_concatenated_shards_keep_their_own_labels(compress, padding, tmp_path):
    shards = [tar_bytes([("0.jpg", b"%d" % i), ("0.cls", b"%d" % i)]) for i in range(3)]
    if padding == "none":
        shards = [shard[: 6 * 512] for shard in shards]
    (path := tmp_path / "all.tar").write_bytes(b"".join(map(compress, shards)))
    assert read_samples(path) == [("0.jpg", i, b"%d" % i) for i in range(3)]


@pytest.mark.parametrize("blocking_factor", ["1", "20", "126", "2048"])
def test_padding_of_any_blocking_factor_is_skipped(blocking_factor, tmp_path):
    write_files(tmp_path, [("a/0.jpg", b"a"), ("b/0.jpg", b"b")])
    for name in "ab":
        run_tar(tmp_path, "-b", blocking_factor, "-cf", f"{name}.tar", name)
    content = b"".join((tmp_path / f"{name}.tar").read_bytes() for name in "ab")
    (tmp_path / "all.tar").write_bytes(content)
    assert read_samples(tmp_path / "all.tar") == [("a/0.jpg", 0, b"a"), ("b/0.jpg", 1, b"b")]


@pytest.mark.parametrize(("start", "size"), [(4096, 512), (4096, 4096), (8192, 10**6)])
def test_zeroed_headers_are_not_an_end_marker(start, size, tmp_path):
    content = bytearray(tar_bytes((f"{i % 2}/{i}.jpg", b"x") for i in range(40)))
    content[start : start + size] = bytes(len(content[start : start + size]))
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(DataError, match=rf"a\.tar .*zeros .* at byte {start:,}"):
        read_samples(tmp_path / "a.tar")


def test_a_truncated_nested_tar_does_not_continue_into_the_next(tmp_path):
    inner = tar_bytes([("0.jpg", b"x"), ("1.jpg", b"y")])
    path = write_tar(tmp_path / "a.tar", [(f"{SYNSETS[0]}.tar", inner[:1024]), ("b.tar", inner)])
    with pytest.raises(DataError, match="past the end of its archive"):
        read_samples(path)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize(
    "option", ["--format=gnu", *(f"--sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]
)
def test_sparse_members_equal_their_files(name, option, tmp_path, monkeypatch):
    monkeypatch.setattr(extents, "WORTH_KEEPING_SECONDS", 0)
    root = write_files(tmp_path / "images", [("a/dense.bmp", b"dense"), ("b/sparse.bmp", b"")])
    with (root / "b/sparse.bmp").open("wb") as file:
        for index in range(1, 60):
            file.seek(index * 16384)
            file.write(b"segment %d" % index)
        file.truncate(1 << 20)
    options = [option] if "format" in option else ["--format=posix", option]
    run_tar(root, "--sparse", "--hole-detection=raw", *options, "-caf", f"../{name}", "a", "b")
    assert (tmp_path / name).stat().st_size < 1 << 19
    for _ in ("scanned", "cached"):
        assert read_samples(tmp_path / name) == read_samples(root)


def test_updated_members_and_links_equal_the_extracted_files(tmp_path):
    root = write_files(tmp_path / "images", [("a/0.jpg", b"old"), ("b/1.jpg", b"1"), (".x", b"x")])
    (root / "b/hard.jpg").hardlink_to(root / "a/0.jpg")
    (root / "b/hidden.jpg").symlink_to("../.x")
    (root / "b/chain.jpg").symlink_to("hidden.jpg")
    (root / "b/replaced.jpg").symlink_to("1.jpg")
    run_tar(root, "-cf", "../a.tar", ".x", "a", "b", "b/1.jpg")
    for name in ("a/0.jpg", "b/replaced.jpg"):
        (root / name).unlink()
        (root / name).write_bytes(b"new")
        run_tar(root, "-rf", "../a.tar", name)
    (tmp_path / "extracted").mkdir()
    run_tar(tmp_path / "extracted", "-xf", "../a.tar")
    assert sorted(read_samples(tmp_path / "a.tar")) == read_samples(tmp_path / "extracted")

    (root / "c").symlink_to("a")
    run_tar(root, "-rf", "../a.tar", "c")
    with pytest.raises(DataError, match=r"c in .*a\.tar is a link to a directory"):
        read_samples(tmp_path / "a.tar")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        *(
            (make_header("x", kind, size), "exceeds the limit of 1,048,576 bytes")
            for kind in (b"L", b"K", b"x", b"g")
            for size in (1 << 40, -512)
        ),
        (make_header("x", b"L") * 3000, "exceeds the limit"),
        (make_header("x" * 5000), "4,096 characters"),
        (make_header("x", b"x", 1 << 19) + b"1" * (1 << 19), "invalid pax record"),
        (make_header("a/0.jpg", size=-512), "negative size"),
        (make_header("a/0.jpg", size=1 << 40), "over 1,073,741,824 bytes"),
        (make_header("0.cls", size=1 << 40), "over 268,435,456 bytes"),
        (make_header("a/0.jpg", b"M"), "another volume"),
    ],
    ids=lambda value: "header" if isinstance(value, bytes) else value,
)
def test_header_limits(header, message, tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(header + bytes(10240), 1))
    with pytest.raises(DataError, match=rf"a\.tar\.gz.*{message}"):
        read_samples(tmp_path / "a.tar.gz")


def write_shard(path, *samples):
    files = [
        (
            f"{index}.{field}",
            b"%d" % value if "cls" in field.lower() else json.dumps(value).encode(),
        )
        for index, sample in enumerate(samples)
        for field, value in ({"jpg": 0} | sample).items()
    ]
    return write_tar(path, files)


@pytest.mark.parametrize(
    "sample",
    [
        {"cls": 7, "coarse.cls": 1},
        {"coarse.cls": 1, "CLS": 7, "fine.cls": 2},
        {"boxes.json": {"label": [1, 2]}, "json": {"label": 7}, "meta.json": {"label": 1}},
        {"json": {"label": 1}, "cls": 7},
        {"fine.cls": 7, "json": {"width": 3}},
    ],
)
def test_label_field_selection(sample, tmp_path):
    assert open_images(write_shard(tmp_path / "a.tar", sample, sample)).labels.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"coarse.cls": 1, "fine.cls": 7}], r"0\.coarse\.cls, 0\.fine\.cls are several"),
        ([{"cls": 7, "coarse.cls": 1}, {"coarse.cls": 1}], r"0\.cls .* and 1\.coarse\.cls"),
        ([{"cls": 7, "json": {"label": 1}}, {"json": {"label": 1}}], r"0\.cls .* and 1\.json"),
        ([{"json": {"label": "x" * 2000}}], r"0\.json .*1,024 characters"),
    ],
)
def test_ambiguous_label_fields_are_named(samples, message, tmp_path):
    with pytest.raises(DataError, match=message):
        open_images(write_shard(tmp_path / "a.tar", *samples))


def test_label_files_follow_names_with_dots(tmp_path):
    files = [("a.v1.jpg", b""), ("a.v1.cls", b"1"), ("b.v2.jpg", b""), ("b.v2.cls", b"2")]
    assert open_images(write_tar(tmp_path / "a.tar", files)).labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    "pattern",
    [
        "s-{000,002}.tar",
        "s-{000..010..2}.tar",
        "s-{0..011}.tar",
        "s-{003..001}.tar",
        "s-0{0{1..3},1{0,1}}.tar",
        "{s-000.tar,s-005.tar}",
        "s-000.{tar,tar}",
        "s-{000..001}.tar::ROOT/s-007.tar",
    ],
)
def test_patterns_expand_as_in_webdataset(pattern, tmp_path):
    from webdataset.shardlists import expand_urls

    write_files(tmp_path, [(f"s-{index:03}.tar", b"") for index in range(12)])
    path = tmp_path / pattern.replace("ROOT", str(tmp_path))
    assert list(map(str, find_shards(path))) == expand_urls(str(path))


@pytest.mark.parametrize(
    "pattern",
    ["{0..99999999999}.tar", "{a,{0..9999}{0..9999}}.tar", "{a,b}" * 40 + ".tar", "{.tar"],
)
def test_invalid_and_oversized_patterns(pattern, tmp_path):
    with pytest.raises(DataError, match=r"invalid shard pattern .*(1,000,000 paths|Unbalanced)"):
        open_images(tmp_path / pattern)


def test_an_unsupported_shard_is_not_dropped(tmp_path):
    write_files(tmp_path, [("0.tar", b""), ("1.tar.zst", b"")])
    with pytest.raises(DataError, match=r"1\.tar\.zst"):
        open_images(tmp_path)


def test_a_corrupt_cached_index_is_rebuilt(items, tmp_path, monkeypatch):
    monkeypatch.setattr(extents, "WORTH_KEEPING_SECONDS", 0)
    expected = read_samples(path := stores.LAYOUTS["tar"](tmp_path, items))
    [entry] = (tmp_path / ".cache").rglob("*.npz")
    content = entry.read_bytes()
    for damaged in (b"", content[:-100], content.replace(b"000003", b"000004")):
        entry.write_bytes(damaged)
        assert read_samples(path) == expected


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize("directory", ["", "x/"])
def test_a_metadata_file_gives_the_labels_as_in_a_directory(name, directory, tmp_path):
    metadata = f"file_name,label\n{directory}0.jpg,dog\n{directory}1.jpg,cat\n".encode()
    files = [(f"data/{directory}{index}.jpg", b"%d" % index) for index in range(2)]
    path = write_tar(tmp_path / name, [*files, ("data/metadata.csv", metadata)])
    source = open_images(path, in_order=True)
    assert (source.labels.tolist(), source.classes) == ([1, 0], ["cat", "dog"])

    files = [("data/a/0.jpg", b""), ("data/b/1.jpg", b"")]
    write_tar(path, [*files, ("data/metadata.csv", b"file_name,label\na/0.jpg,dog\n")])
    with pytest.raises(DataError, match=f"{path}/data/b/1.jpg has no label in {path}/data/meta"):
        open_images(path, in_order=True)


def test_media_without_an_image_suffix_is_read_or_refused(items, tmp_path):
    image = items[0].file
    files = [("logo.svg", b""), ("a/0.jpg", image), ("a/0.depth.exr", b""), ("b/1.jpg", image)]
    path = write_tar(tmp_path / "a.tar", [*files, ("b/2", image), ("b/notes", b"text")])
    assert read_samples(path) == [("a/0.jpg", 0, image), ("b/1.jpg", 1, image), ("b/2", 1, image)]
    with pytest.raises(DataError, match=r"b/2\.heic in .*a\.tar is not a readable image"):
        read_samples(write_tar(path, [*files, ("b/2.heic", b"")]))

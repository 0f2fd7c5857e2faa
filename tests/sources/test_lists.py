"""List files: each ordinary form gives the clean file's result, or a message with the cause."""

import csv
import io
import random

import pytest
from sources.stores import write_files
from timm.data import ImageNetInfo
from torchvision.models.video import R3D_18_Weights

from headrace.pipelines import DataError
from headrace.pipelines.sources.files import IMAGE_SUFFIXES
from headrace.pipelines.sources.list_files import read_list
from headrace.pipelines.sources.opening import open_images

PATHS = ["cats/a 1.jpg", "dogs/é.PNG", "cats/b.jpeg"]


@pytest.fixture
def read(tmp_path):
    def read_text(text, labelled=True):
        (tmp_path / "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        paths, labels, classes = read_list(tmp_path / "list.txt", IMAGE_SUFFIXES, labelled)
        return paths, labels.tolist(), classes

    return read_text


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{path} {label}\n"),
        ("", "  {path}   {label}  \n\n"),
        ("", "{path}\t{label}\r\n"),
        ("", "{path},{label}\r"),
        ("", "{path}, {label},,\n,,,\n"),
        ("", "{label},{path}\n"),
        ("", '"{path}" "{label}"\n'),
        ("\ufeff", '"{path}";"{label}"\r\n'),
        ("", "{backslashed} | {label}\n"),
        ("# A comment\n", "{path} {label}\n# {path} 9\n"),
        ("path label\n", "{path} {label}\n"),
        ("label path\n", "{label} {path}\n"),
        ("file size label\n", '"{path}" 12 {label}\n'),
        ("\ufeffFile name;Species\r\n", "{path};{label}\r\n"),
        ("sep=;\nMy photos, 2024\n\nLabel;Image\n", "{label};{path}\n"),
        (",path,label\n", "{row},{path},{label}\n"),
        ("0,1\n", "{path},{label}\n"),
        ("id,path,kind,split\n", "{row},{path},{label},train\n"),
        ("path,class_name,label,note\n", "{path},x,{label},\n"),
    ],
)
@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["0", "1", "0"], None),
        (["0.0", "+1", "0.000E+00"], None),
        (["cat", "dog", "cat"], ["cat", "dog"]),
    ],
)
def test_ordinary_forms(read, header, row, labels, classes):
    rows = (
        row.format(path=path, backslashed=path.replace("/", "\\"), label=label, row=number)
        for number, (path, label) in enumerate(zip(PATHS, labels, strict=True))
    )
    assert read(header + "".join(rows)) == (PATHS, [0, 1, 0], classes)


def test_whatever_the_csv_module_writes(read):
    rng = random.Random(0)

    def text():
        return "x" + "".join(rng.choices([*"ab'\"#(.-é猫", ", ", "; "], k=rng.randint(0, 8))) + "z"

    for _ in range(300):
        classes = sorted(f"{name}{text()}" for name in "pq")
        rows = [(f"{n}{text()}.jpg", rng.choice(classes)) for n in range(4)]
        header, order = rng.choice([([], 1), ([("path", "label")], 1), ([("path", "label")], -1)])
        file = io.StringIO()
        writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=rng.choice([0, 1]))
        writer.writerows(row[::order] for row in header + rows)
        paths, labels, found = read(file.getvalue())
        assert list(zip(paths, (found[label] for label in labels), strict=True)) == rows


@pytest.mark.parametrize(
    "names",
    [
        ["ski", "mask", "ski mask", "tiger cat", "sea lion"],
        ["maillot", "maillot, tank suit", "tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["Pepper,_bell___healthy", "Pepper,_bell___Bacterial_spot"],
        ["Audi S4 Sedan 2012", "BMW M3 Coupe 2012"] * 2,
        ["black/white", "R&B", "1,000 lire"],
        ["[0-10]", "[unknown]", "[Something] colliding with [something]"],
        ["a", ",", ";", "/"],
    ],
)
def test_class_names_that_resemble_several_labels(read, names):
    _, labels, classes = read("".join(f"{n}.jpg\t{name}\n" for n, name in enumerate(names)))
    assert [classes[label] for label in labels] == names


def test_published_class_names_are_accepted(read):
    info = ImageNetInfo()
    imagenet = [info.index_to_description(index) for index in range(1000)]
    for names in (imagenet, R3D_18_Weights.KINETICS400_V1.meta["categories"]):
        assert read("".join(f"{n}.jpg\t{name}\n" for n, name in enumerate(names)))[2] == sorted(
            {*names}
        )


def test_nfc_and_nfd_names_are_one_class(read):
    assert read("a.jpg,e\u0301\nb.jpg,f\nc.jpg,é\n")[1:] == ([1, 0, 1], ["f", "é"])
    assert read("a.jpg,e\u0301\nb.jpg,f\n")[1:] == ([0, 1], ["e\u0301", "f"])


def test_leading_slash_is_relative_unless_the_absolute_path_exists(tmp_path):
    write_files(tmp_path, [("data_256/a/1.jpg", b"1"), ("data_256/b/2.jpg", b"2")])
    for prefix in ("", tmp_path / "data_256"):
        (tmp_path / "train.txt").write_text(f"{prefix}/a/1.jpg 0\n{prefix}/b/2.jpg 1\n")
        assert open_images(tmp_path / "train.txt").read(1) == b"2"


def test_extra_columns_that_resemble_annotations(read):
    assert read("path,label,labels\na.jpg,1,cat\nb.jpg,0,dog\n")[1] == [1, 0]
    assert read("path,label,usage\na.jpg,1,casual\nb.jpg,0,festival\n")[1] == [1, 0]
    with pytest.raises(DataError, match="second label"):
        read("path,label,labels\na.jpg,1,cat\nb.jpg,1,dog\n")


def test_spaces_in_class_names(read):
    assert read("a.jpg hen\nb.jpg bullet train\n")[2] == ["bullet train", "hen"]
    assert read("a b.jpg white shark\nc.jpg hen, old\n")[1:] == (
        [1, 0],
        ["hen, old", "white shark"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no files"),
        ("id,label\nabc,cat\n", "lists no files"),
        ("a.jpg 0\nb.jpg\n", "line 2: it has no label"),
        ("a.jpg,cat\nb.jpg,NaN\n", "line 2: it has no label, only 'NaN'"),
        ("a.jpg\nb.jpg\n", "line 1: it has no label"),
        (",path\n0,a.jpg\n1,b.jpg\n", "line 2: it has no label"),
        ("path,split\na.jpg,train\nb.jpg,train\n", "line 2: it has no label"),
        ("1,a.jpg\n2,b.jpg\n3,c.jpg\n", "row number or a label"),
        ("a.jgp,cat\nb.jpg,dog\n", "line 1: expected a file name"),
        ("a,cat\nb.jpg,cat\n", "line 1: expected a file name"),
        ("a 7\nb.jpg 1\n", "line 1: expected a file name"),
        ("a.jpg 0\nb.pdf 1\n", "line 2: expected a file name"),
        ("a.jpg,0\nb.jpg;1\n", "line 2: expected a file name"),
        ("a.jpg 0\nb.jpg l\n", "line 2: the label 'l' is a name, but .*line 1 has a number"),
        ("a.jpg cat\nb.jpg Cat\n", "line 2: .*another spelling of 'cat'"),
        ("a.jpg,cat\nb.jpg,cat\u200b\n", "another spelling"),
        ("a.jpg,cat\nb.jpg,#REF!\n", "line 2: it has no label"),
        ("a.jpg,cat|dog\nb.jpg,bird|fish\n", "line 1: expected one label"),
        ("a.jpg,cat\nb.jpg,cat;bird\n", "line 2: expected one label"),
        ('a.jpg,scab\nb.jpg,rust\nc.jpg,"scab,rust"\n', "line 3: expected one label"),
        ('a.jpg,"cat, dog"\nb.jpg,"dog, bird"\n', "line 1: expected one label"),
        ("a.jpg,scab\nb.jpg,rust\nc.jpg,scab rust\n", "line 3: expected one label"),
        ("a.jpg,cat\nb.jpg,dog\nc.jpg,dog/cat\n", "line 3: expected one label"),
        ("a.jpg;['cat', 'dog']\n", "expected one label"),
        ("a.jpg,a cat on a sofa\nb.jpg,two dogs play outside\n", "labels are captions"),
        ("a.jpg,Two cats sleeping.\nb.jpg,Sunset over hills.\n", "labels are captions"),
        ("a.jpg,cat dog\nb.jpg,cat\nc.jpg,dog bird\nd.jpg,bird\n", "line 1: expected one label"),
        ("path,url\na.jpg,x/1\nb.jpg,x/2\n", "it has no label"),
        ("path,caption\na.jpg,cat\nb.jpg,dog\n", "'caption' holds captions"),
        ("image text\na.jpg STOP\nb.jpg EXIT\n", "'text' holds captions"),
        ("path,label,label2\na.jpg,cat,\nb.jpg,cat,dog\n", "line 3: .*'label2' holds a second"),
        ("a.jpg train\nb.jpg test\n", "split names"),
        ("path,is_train\na.jpg,0\nb.jpg,1\n", "mixes splits"),
        ("path,label,is_valid\na.jpg,0,False\nb.jpg,1,True\n", "mixes splits.*'is_valid'"),
        ("path,label,split\na.jpg,0,0\nb.jpg,1,1\n", "mixes splits"),
        ("cat,a.jp2\ndog,b.jpg\n", "line 1: expected a file name"),
        ("title\n" * 200, "lists no files .* in its first 101 lines"),
        ("a.jpg,cat\nb.jpg,cat.\n", "another spelling"),
        ("a.jpg,cat\0\n", "control character"),
        ("a.jpg 0\nb.jpg -1\n", "line 2: the label -1 is not a whole number"),
        ("a.jpg 0.5\n", "not a whole number"),
        ("a.jpg 1" + "0" * 5000, "not a whole number"),
        ("a.jpg;0,5\n", "expected one label"),
        ("a.jpg,1 5\n", "expected one label"),
        ("a.jpg,cat\nb.jpg,dog\nc.jpg,cat|dog\n", "line 3: expected one label"),
        ("a.jpg 1 5\n", "several columns"),
        ("a.jpg 0 daisy\n", "several columns"),
        ("a.jpg daisy train\n", "several columns"),
        ("path,x,y\na.jpg,1,2\n", "several columns"),
        ("a.jpg,0\nb.jpg,0,1\n", "line 2: more columns"),
        ("a.jpg,a_mask.png\n", "one column of file names"),
        ("a.jpg a_mask.png\nb.jpg b_mask.png\n", "no label"),
        ("a.jpg 0\nb.jpg 1\na.jpg 1\n", "line 1: a.jpg is listed again below"),
        ("é.jpg 0\n".encode("cp1252"), "not UTF-8"),
        ("a.jpg 0\n".encode("utf-16"), "not UTF-8"),
        ("x" * 200_000, "line 1: over 100,000 characters"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_ambiguous_or_wrong_lists_are_refused(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_prediction_needs_no_labels(read):
    for text in (
        "a b.jpg\nc.jpg\n",
        "path\na b.jpg\nc.jpg\n",
        "a b.jpg -1\nc.jpg -1\n",
        "a b.jpg,x|y\nc.jpg,z\n",
        "path,caption\na b.jpg,x\nc.jpg,y\n",
    ):
        assert read(text, labelled=False) == (["a b.jpg", "c.jpg"], [-1, -1], None)


@pytest.mark.parametrize(
    ("listing", "folders"),
    [
        ("val.txt", [".", "val"]),
        ("val.txt", ["val", "train"]),
        ("meta/val.txt", ["val", "train"]),
        ("labels.csv", ["images"]),
    ],
)
def test_where_paths_start(listing, folders, tmp_path):
    write_files(tmp_path, [(f"{folder}/a.jpg", folder.encode()) for folder in folders])
    write_files(tmp_path, [(listing, b"a.jpg 0")])
    assert open_images(tmp_path / listing).read(0) == folders[0].encode()


def test_unclear_or_missing_files(tmp_path):
    write_files(tmp_path, [("train/a.jpg", b""), ("test/a.jpg", b""), ("all.txt", b"a.jpg 0")])
    with pytest.raises(DataError, match=r"could be in .*test or in .*train"):
        open_images(tmp_path / "all.txt")
    write_files(tmp_path, [("train.txt", b"a.jpg 0\nb.jpg 1")])
    with pytest.raises(DataError, match=r"train/b\.jpg is listed in"):
        open_images(tmp_path / "train.txt").check_present()
    write_files(tmp_path, [("train.txt", "a.jpg 0\né.jpg 1".encode()), ("train/e\u0301.jpg", b"")])
    with pytest.raises(DataError, match="differs from it in case or accents"):
        open_images(tmp_path / "train.txt").check_present()


def test_a_list_that_mixes_splits_is_refused(read):
    read("path,label,split\na.jpg,0,train\nb.jpg,1,train\n")
    read("a.jpg train\nb.jpg boat\n")
    with pytest.raises(DataError, match=r"mixes splits \(train, val\)"):
        read("path,label,split\na.jpg,0,train\nb.jpg,1,val\n")

"""Fuzz the list, metadata, class file and COCO parsers: python fuzz_annotations.py [SECONDS].

A parser must return or raise DataError. Any other exception ends the run and prints its input.
"""

import itertools
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from headrace.pipelines.dense.legends import listed_legend
from headrace.pipelines.dense.people import open_people
from headrace.pipelines.errors import DataError
from headrace.pipelines.sources.opening import open_images

LISTS = [
    "a/1.jpg 0\nb/2.jpg 1\n",
    "/a/1.jpg cat\n/b/2.jpg white shark\n",
    'Title\n\nid,path,label,split\n1,"a/1.jpg",cat,train\n2,b/2.jpg,dog,train\n',
    "label path size\ncat a/1.jpg 3\ndog b/2.jpg 4\n",
]
PARSERS = {
    "list.txt": (LISTS, lambda file: open_images(file).check_present()),
    "classes.txt": (["id,name\n0,sky\n255,road\n", "sky\nroad\n", "sky 0\nroad 1"], listed_legend),
    "metadata.csv": (
        ['file_name,label,text\na/1.jpg,0,"x\ny"\nb/2.jpg,1,z\n'],
        lambda file: open_images(file.parent),
    ),
    "metadata.jsonl": (
        ['{"file_name": "a/1.jpg", "label": 0}\n{"file_name": "b/2.jpg", "label": 1}\n'],
        lambda file: open_images(file.parent),
    ),
    "coco.json": (None, lambda file: open_people(file).check_present()),
}
TOKENS = [
    *' \t\n\r,;|"\\/#.-[]{}:\0\x0b\x85\ufeff\u0301\u0663\xb2\udcff',
    *(".jpg", "label", "split", "train", "1e99", "nan", "0", "..", "sep=", "text"),
]
JSON_VALUES = [
    *(None, True, -1, 0, 2**70, 1e300, float("nan"), "", "1", "\0", "\ud800", "x" * 5000),
    *([], {}, [[]], [1], [None] * 4, ["1"] * 4, [[1, 2]] * 4, [1e300] * 6),
]


def mutate_text(text: str, rng: Random) -> bytes:
    for _ in range(rng.randint(1, 5)):
        start = rng.randint(0, len(text))
        token = rng.choice(TOKENS) * rng.choices([0, 1, 2, 20_000], [10, 60, 10, 1])[0]
        text = text[:start] + token + text[start + rng.choice([0, 0, 1, 5]) :]
    return text.encode(errors="surrogateescape")


def mutate_coco(rng: Random) -> bytes:
    person = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 4, 4], "iscrowd": 0}
    document = {
        "images": [{"id": 1, "file_name": "a/1.jpg", "height": 8, "width": 8}],
        "annotations": [person | {"area": 9, "keypoints": [1, 1, 2, 0, 0, 0]} for _ in range(2)],
        "categories": [{"id": 1, "name": "person", "keypoints": ["nose", "tail"]}],
    }
    if rng.random() < 0.2:
        return mutate_text(json.dumps(document), rng)
    for _ in range(rng.randint(1, 2)):
        node = document
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.2:
                break
            node = node[key]
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = json.loads(json.dumps(rng.choice(JSON_VALUES)))
    return json.dumps(document).encode()


def create_source(root: Path) -> None:
    for name in ("a/1.jpg", "b/2.jpg"):
        (root / name).parent.mkdir(parents=True)
        (root / name).touch()


def run_case(root: Path, seed: int) -> None:
    rng = Random(seed)
    name = rng.choice(list(PARSERS))
    texts, parse = PARSERS[name]
    content = mutate_text(rng.choice(texts), rng) if texts else mutate_coco(rng)
    (file := root / name).write_bytes(content)
    try:
        parse(file)
    except DataError as error:
        assert str(root) in str(error), (seed, error)
    except Exception as error:
        error.add_note(f"seed={seed}, {name}: {content[:500]!r}")
        raise
    finally:
        file.unlink()


def main(duration: float) -> None:
    deadline, slowest = time.monotonic() + duration, (0.0, 0)
    with tempfile.TemporaryDirectory() as directory:
        create_source(root := Path(directory, "source"))
        for seed in itertools.count():
            start = time.process_time()
            run_case(root, seed)
            slowest = max(slowest, (time.process_time() - start, seed))
            if time.monotonic() > deadline:
                break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{seed + 1:,} cases; slowest {slowest[0]:.2f} s (seed {slowest[1]}); peak {peak} MiB")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)

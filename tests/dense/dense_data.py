"""Drawn data sets whose pixels give their labels away."""

import json
from random import Random

import numpy as np
from PIL import Image, ImageDraw

SHAPES = ["background", "circle", "square", "triangle"]
TINTS = np.array([(30, 30, 30), (220, 40, 40), (40, 220, 40), (40, 40, 220)], np.uint8)
LIMBS = ["eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"]
JOINTS = ["nose", *(f"{side}_{limb}" for limb in LIMBS for side in ("left", "right"))]
# A joint and its mirror image differ in blue alone.
DOTS = np.array([(255, 255, 128)] + [(30 * n, 240 - 30 * n, b) for n in range(8) for b in (0, 255)])


def save(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_scenes(folder, count, seed):
    """Each class has a tint. A strip along the top is ignored."""
    rng = Random(seed)
    for index in range(count):
        size = (rng.choice((64, 80, 100)), rng.choice((50, 64, 90)))
        mask = Image.new("L", size)
        draw = ImageDraw.Draw(mask)
        for label, sides in ((1, 32), (2, 4), (3, 3)):
            circle = (rng.uniform(0, size[0]), rng.uniform(0, size[1]), rng.uniform(14, 24))
            draw.regular_polygon(circle, sides, fill=label)
        save(TINTS[np.asarray(mask)], folder / "images" / f"{index:02}.png")
        draw.rectangle((0, 0, size[0], 2), fill=255)
        save(mask, folder / "masks" / f"{index:02}.png")
    (folder / "classes.txt").write_text("\n".join(SHAPES))


def write_people(root, count, suffix=".jpg"):
    """COCO's layout. Each joint is a dot of its own colour, on a grid within its person's box."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for index in range(count):
        photo = Image.fromarray(rng.integers(90, 110, (200, 300, 3), dtype=np.uint8))
        draw, entry = ImageDraw.Draw(photo), {"image_id": 50 - index, "category_id": 1}
        for left in (10, 160):
            cells = rng.permutation(24)[:17]
            points = np.column_stack([left + 15 + cells % 4 * 30, 25 + cells // 4 * 30])
            for point, colour in zip(points.tolist(), DOTS.tolist(), strict=True):
                draw.circle(point, 9, fill=tuple(colour))
            joints = np.column_stack([points, rng.choice([0, 1, 2], 17, p=[0.1, 0.3, 0.6])])
            joints *= joints[:, 2:] > 0
            annotations.append(entry | _person([left, 10, 120, 180], joints))
        annotations.append(entry | _person([0, 0, 150, 200], np.zeros((17, 3)), crowd=1))
        annotations.append(entry | _person([280, 5, 10, 20], np.zeros((17, 3))))
        save(photo, root / "val2017" / f"{index}{suffix}", quality=95)
        images.append(
            {"id": 50 - index, "file_name": f"{index}{suffix}", "height": 200, "width": 300}
        )
    document = {
        "info": {},
        "images": images,
        "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
        "categories": [{"id": 1, "name": "person", "keypoints": JOINTS}],
    }
    file = root / "annotations" / "person_keypoints_val2017.json"
    file.parent.mkdir()
    file.write_text(json.dumps(document))
    return file


def _person(box, joints, crowd=0):
    return {
        "bbox": box,
        "area": box[2] * box[3] / 2,
        "iscrowd": crowd,
        "keypoints": joints.ravel().tolist(),
        "num_keypoints": int((joints[:, 2] > 0).sum()),
    }

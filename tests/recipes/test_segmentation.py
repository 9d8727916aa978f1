import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy import ndimage

from tests.recipes import scripts

recipe, stand_ins = scripts.imported("segmentation"), scripts.imported("stand_ins")
COLOURS = dict(zip((0, 1, 17, 90), [(0, 0, 0), *stand_ins.COLOURS.values()]))


def rows(path, size):
    """Gives an epoch's valid rows, by their index."""
    records = recipe.read_annotations(path, path.parent / "images", path.parent / "masks")
    found = [
        {name: values[row] for name, values in batch.items()}
        for batch in map(jax.device_get, recipe.load_batches(records, 16, size))
        for row in np.flatnonzero(batch["valid"])
    ]
    return sorted(found, key=lambda row: row["index"])


@pytest.mark.parametrize("size", [48, 200], ids=["shrunk", "enlarged"])
def test_an_image_its_mask_and_its_boxes_stay_together(size):
    path = Path(stand_ins.coco())
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for photo in (path.parent / "images").glob("1*.jpg"):
        Image.open(photo).save(photo, exif=turned, quality=95)

    found, directions = rows(path, size), set()
    assert [row["index"] for row in found] == list(range(40))
    for row in found:
        mask, labels = row["mask"], row["labels"][row["labels"] >= 0].tolist()
        stored = np.unique(Image.open(path.parent / f"masks/{row['index']}.png"))
        assert mask.shape == (size, size) and {*np.unique(mask), *labels} <= set(stored)
        assert set(np.unique(mask)) <= {0, *labels}  # every object in view has its box
        for label in np.unique(mask):
            # Interpolation and JPEG blur the edges, so those are left out.
            inside = ndimage.binary_erosion(mask == label, iterations=1 + size // 40)
            assert np.abs(row["image"][inside] - np.array(COLOURS[label])).max(initial=0) < 90
        for label, box in zip(labels, row["boxes"] * size):
            ys, xs = np.nonzero(mask == label)
            if len(xs):
                around = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
                np.testing.assert_allclose(box, around, atol=0.51)
            else:
                assert min(box[2:] - box[:2]) < 1  # a sliver between two pixels' centres
        if len(labels) > 1:
            directions.add(row["boxes"][0, 0] < row["boxes"][1, 0])
    assert directions == {True, False}  # some were flipped
    assert all((row["labels"] == -1).all() for row in found[::4])  # the images with no box


def test_bad_files_are_masked_and_crowds_are_left_out():
    path = Path(stand_ins.coco())
    coco = json.loads(path.read_text())
    coco["annotations"] = [{**one, "iscrowd": 1} for one in coco["annotations"]]
    path.write_text(json.dumps(coco))
    images, masks = path.parent / "images", path.parent / "masks"
    (images / "1.jpg").unlink()
    (images / "2.jpg").write_bytes((images / "2.jpg").read_bytes()[:-100])
    Image.open(masks / "3.png").convert("RGB").save(masks / "3.png")
    Image.open(masks / "5.png").resize((9, 9)).save(masks / "5.png")
    with pytest.warns(UserWarning, match="skipped"):
        found = rows(path, 32)
    assert [row["index"] for row in found] == [0, 4, *range(6, 40)]
    assert all(row["labels"].tolist() == [-1] for row in found)


def test_the_script_counts_the_same_with_and_without_a_path():
    output = scripts.run("segmentation")
    assert scripts.run("segmentation", "stand-ins/coco/annotations.json") == output
    boxes = [(row["labels"] >= 0).sum() for row in rows(Path(stand_ins.coco()), 128)]
    assert list(map(int, re.findall(r"\d+", output))) == [40, sum(boxes), boxes.count(0)]

import contextlib
import re
import signal
import types
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from PIL import Image
from scipy.special import log_softmax

import dali_jax_sharding as djs
from tests.recipes import scripts
from tests.shards.writers import write_tar

recipe, stand_ins = scripts.imported("classification"), scripts.imported("stand_ins")
pytestmark = pytest.mark.filterwarnings("ignore:skipped", "ignore:.*now deprecated")

STEPS, SIZE = 24, 28
OPTIONS = ["--steps", STEPS, "--save-every", 3, "--batch-size", 8, "--size", SIZE]
CLOSE = 0.01
"""Meshes add up gradients in different orders, and bfloat16 keeps about two decimal digits."""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run on a folder that is killed and resumed, and a whole one on shards of the same files."""
    home = tmp_path_factory.mktemp("classification")
    with contextlib.chdir(home):
        folder = Path(stand_ins.class_folders()).absolute()
        for i in range(21):
            (folder / "checks" / f"bad-{i}.jpg").write_text("not an image")

        with scripts.started("classification", *OPTIONS, devices=2) as process:
            # Orbax finishes one checkpoint before it begins the next, so step 3 has been saved.
            killed = process.stdout.readline() + process.stdout.readline()
        resumed = scripts.run("classification", folder, *OPTIONS)

        members = []
        for i, sample in enumerate(djs.ImageFolder(folder)):
            members += [(f"{i}.jpg", bytes(sample["data"])), (f"{i}.cls", b"%d" % sample["label"])]
        write_tar(home / "0.tar", [("unlabelled.jpg", members[0][1]), *members[:100]])
        write_tar(home / "1.tar", members[100:])
        whole = scripts.run("classification", "{0..1}.tar", "--checkpoints", "whole", *OPTIONS)
    return types.SimpleNamespace(
        home=home, folder=folder, process=process, killed=killed, resumed=resumed, whole=whole
    )


def test_a_killed_run_continues_on_another_mesh_to_the_same_losses(runs):
    killed, resumed, whole = map(scripts.losses, (runs.killed, runs.resumed, runs.whole))
    assert runs.process.returncode == -signal.SIGKILL
    assert list(killed) == [3, 6] and list(whole) == list(range(3, STEPS + 1, 3))
    assert 3 < min(resumed) < STEPS == max(resumed)
    for part in killed, resumed:
        assert part == pytest.approx({step: whole[step] for step in part}, abs=CLOSE)
    assert np.std(list(whole.values())) > 5 * CLOSE  # so other batches would give other losses


def test_evaluation_counts_each_good_image_once(runs):
    photos = djs.ImageFolder(runs.folder)
    val = photos.split([0.9, 0.1], stratify="label")[1]
    paths = [Path(val.name(i)) for i in range(len(val)) if "bad-" not in Path(val.name(i)).name]
    assert len(paths) < len(val) and len(val) % 8  # there are bad files, and there is padding

    def centre(path):
        image = Image.open(path)
        width, height = (32 * side // min(image.size) for side in image.size)
        top, left = round((height - SIZE) / 2), round((width - SIZE) / 2)
        resized = np.asarray(image.resize((width, height), Image.BILINEAR))
        return resized[top : top + SIZE, left : left + SIZE]

    labels = np.array([photos.classes.index(path.parent.name) for path in paths])
    images, apply = np.stack(list(map(centre, paths))), jax.jit(recipe.Net(classes=3).apply)
    for output, checkpoints in (runs.resumed, "checkpoints/classification"), (runs.whole, "whole"):
        saved = ocp.StandardCheckpointer().restore(runs.home / checkpoints / f"{STEPS}/state")
        logits = np.asarray(apply(saved["params"], images))
        right, count, loss = re.search(r"(\d+) of (\d+) right, loss (.+)", output).groups()
        assert (int(right), int(count)) == ((logits.argmax(1) == labels).sum(), len(paths))
        expected = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()
        assert float(loss) == pytest.approx(expected, abs=CLOSE)
        assert expected < 0.9 * np.log(3)  # it has learned something


def test_mix_up_blends_a_label_as_it_does_its_image_and_takes_nothing_from_a_bad_row():
    def sample(i):
        return None if i % 5 == 2 else {"image": np.full((2, 2, 3), i, np.uint8), "label": i}

    batch = next(djs.load([sample(i) for i in range(64)], batch_size=64, keys="key"))
    images, targets = jax.device_get(jax.jit(recipe.mix_up, static_argnums=1)(batch, 64))
    good = np.arange(64) % 5 != 2
    np.testing.assert_allclose(images[:, 1, 1, 1], targets @ np.arange(64), atol=1e-4)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    own = targets.diagonal()
    assert (own[np.roll(~good, 1)] == 1).all()
    assert len(set(own[good].round(2))) > 10  # each row has its own share

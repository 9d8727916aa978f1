"""TFRecords that TensorFlow writes, against its own reader. `make test-tensorflow` runs this."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import dali_jax_sharding as djs
from tests import data


def example(rng):
    message = tf.train.Example()
    feature = message.features.feature
    feature["image/encoded"].bytes_list.value.append(rng.bytes(rng.integers(3000)))
    feature["label"].int64_list.value.append(rng.integers(-(2**63), 2**63))
    feature["weight"].float_list.value.append(rng.choice([rng.normal(), np.nan, np.inf]))
    lists = {
        "box": ("float_list", rng.normal(size=rng.integers(9))),
        "ids": ("int64_list", rng.integers(-999, 999, rng.integers(300))),
        "wörter": ("bytes_list", [rng.bytes(n) for n in range(rng.integers(4))]),
        "at most one": ("int64_list", [1] * rng.integers(2)),
    }
    for name, (kind, values) in lists.items():
        if (draw := rng.random()) < 0.1:
            feature[name].Clear()  # present, but of no kind
        elif draw < 0.8:
            getattr(feature[name], kind).value.extend(values)
    return message.SerializeToString()


def write(path, count, compression=None):
    rng = np.random.default_rng(count)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for _ in range(count):
            writer.write(example(rng))
    return str(path)


def test_every_kind_of_feature(tmp_path):
    paths = [write(tmp_path / f"s-{i}", count) for i, count in enumerate([200, 0, 100])]
    scalars = {"image/encoded": tf.string, "label": tf.int64, "weight": tf.float32}
    lists = {"box": tf.float32, "ids": tf.int64, "wörter": tf.string, "at most one": tf.int64}
    features = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in scalars.items()}
    features |= {name: tf.io.RaggedFeature(dtype) for name, dtype in lists.items()}
    theirs = tf.data.TFRecordDataset(paths).map(lambda r: tf.io.parse_single_example(r, features))
    ours = djs.TFRecords(paths, ragged=["at most one"], index_dir=tmp_path / "index")
    assert len(ours) == 300
    for got, expected in zip(ours, theirs.as_numpy_iterator(), strict=True):
        assert got.keys() == expected.keys()
        assert got.pop("wörter") == expected["wörter"].tolist()
        assert got.pop("image/encoded") == expected["image/encoded"]
        for name, value in got.items():
            np.testing.assert_array_equal(value, expected[name], strict=True)


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_a_compressed_file_is_refused(compression, tmp_path):
    with pytest.raises(ValueError, match=f"compressed with {compression.lower()}"):
        djs.TFRecords(write(tmp_path / "s", 3, compression), index_dir=tmp_path / "index")


def test_sequence_examples_are_refused(tmp_path):
    message = tf.train.SequenceExample()
    message.context.feature["id"].int64_list.value.append(1)
    message.feature_lists.feature_list["frames"].feature.add().int64_list.value.append(2)
    with tf.io.TFRecordWriter(str(tmp_path / "s")) as writer:
        writer.write(message.SerializeToString())
    with pytest.raises(ValueError, match="SequenceExample"):
        djs.TFRecords(tmp_path / "s", index_dir=tmp_path / "index")


def test_a_folder_of_tensorflow_datasets(tmp_path):
    """Its `SequentialWriter` is used because, unlike a builder, it looks for nothing online."""
    (folder := tmp_path / "pets").mkdir()
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=["cat", "guinea pig"]),
            "objects": tfds.features.Sequence({"bbox": tfds.features.BBoxFeature()}),
            "owner": {"kind": tfds.features.ClassLabel(names=["shop", "home"])},
        }
    )
    identity = tfds.core.DatasetIdentity("pets", tfds.core.Version("1.0.0"), str(folder), "pets")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=4)
    writer.initialize_splits(["train"])
    box = {"bbox": tfds.features.BBox(0.0, 0.25, 0.5, 1.0)}
    samples = [
        {"image": data.noise(i), "label": i % 2, "objects": [box] * (i % 3), "owner": {"kind": 1}}
        for i in range(10)
    ]
    writer.add_examples({"train": samples})
    writer.close_all()

    ours = djs.TFRecords(folder, index_dir=tmp_path / "index")
    records = tf.data.TFRecordDataset(sorted(map(str, folder.glob("*.tfrecord-*"))))
    theirs = records.map(features.deserialize_example).as_numpy_iterator()
    assert len(ours) == 10 and ours.classes == ["cat", "guinea pig"]
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(tf.io.decode_png(got["image"]), expected["image"])
        np.testing.assert_array_equal(
            got["objects/bbox"].reshape(-1, 4), expected["objects"]["bbox"]
        )
        assert got["label"] == expected["label"]
    owners = djs.TFRecords(folder, fields={"label": "owner/kind"}, index_dir=tmp_path / "index")
    assert owners.classes == ["shop", "home"]

"""`Tokens`, against plain slicing."""

import os
import resource
import shutil
import tracemalloc

import numpy as np
import pytest

import dali_jax_sharding as djs
from tests.helpers import epochs, rows_on, valid_ids

EOS = 3


def sliced(tokens, length):
    rows = []
    for start in range(0, len(tokens) - length, length):
        row, segment, position = {"segment_ids": [], "positions": []}, 1, 0
        for token in tokens[start : start + length]:
            row["segment_ids"].append(segment)
            row["positions"].append(position)
            segment, position = (segment + 1, 0) if token == EOS else (segment, position + 1)
        window = tokens[start : start + length + 1].tolist()
        rows.append({**row, "tokens": window[:-1], "targets": window[1:]})
    return rows


@pytest.mark.parametrize(
    ("dtype", "offset", "length"),
    [("uint16", 0, 16), (">u2", 3, 7), ("uint8", 1024, 1), ("int32", 0, 16), ("uint64", 8, 33)],
)
def test_rows_are_slices_of_their_files(dtype, offset, length, tmp_path):
    rng, expected = np.random.default_rng(length), []
    for i, count in enumerate(
        [length + 1, 2 * length, 300 * length + 1, 50 * length + length // 2]
    ):
        tokens = rng.choice([0, EOS, EOS, 200, *range(9)], count).astype(dtype)
        if i % 2:
            np.save(tmp_path / f"{i}.npy", tokens)
        else:
            (tmp_path / f"{i}.bin").write_bytes(bytes(offset) + tokens.tobytes())
        expected += sliced(tokens, length)
    dataset = djs.Tokens(tmp_path / "*", length, dtype=dtype, eos=EOS, offset=offset)
    batches = epochs(
        djs.load(dataset, batch_size=256, shuffle=True, index="i", sharding=rows_on(8))
    )
    assert sorted(valid_ids(batches, "i")) == list(range(len(expected)))
    for batch in batches:
        for name in expected[0]:
            wanted = np.int32([expected[i][name] for i in batch["i"]])
            np.testing.assert_array_equal(batch[name], wanted, name, strict=True)
    assert dataset.name(3) == f"{tmp_path}/2.bin, row 1"


def test_numpy_files_of_different_types_and_any_name(tmp_path):
    np.save(tmp_path / "a.npy", np.int8([-1, 2, 3]))
    np.save(tmp_path / "b.npy", np.uint32([70_000, 5, 6]))
    (tmp_path / "b.npy").rename(tmp_path / "b.bin")
    dataset = djs.Tokens(tmp_path / "*", 2)
    assert dataset.column("tokens").tolist() == [[-1, 2], [70_000, 5]]
    assert dataset[0].keys() == {"tokens", "targets"}


def test_a_trillion_tokens_open_at_once_with_few_open_files(tmp_path):
    for i in range(500):
        with (tmp_path / f"{i:03}.bin").open("wb") as file:
            file.seek(4 * 10**9 - 4)
            file.write(np.uint16([i, i]).tobytes())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 300, limits[1]))
    tracemalloc.start()
    try:
        dataset = djs.Tokens(tmp_path / "{000..499}.bin", 9, dtype="uint16")
        with djs.load(dataset, batch_size=1024, shuffle=True, prefetch=0) as batches:
            batches.seek(10**8)
            assert next(batches)["tokens"].shape == (1024, 9)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(dataset) == 500 * ((2 * 10**9 - 1) // 9) and peak < 5e6
    assert dataset[-1]["targets"].tolist() == [0] * 8 + [499]
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("content", "options", "error", "message"),
    [
        (bytes(40), {}, ValueError, "not a NumPy file.*pass dtype="),
        (bytes(41), {"dtype": "uint16"}, ValueError, "41 bytes.*whole uint16 tokens"),
        (bytes(40), {"dtype": "uint16", "offset": 64}, ValueError, "header of 64"),
        (bytes(8), {"dtype": "uint16"}, ValueError, "has 4 tokens.*needs 5"),
        (b"", {"dtype": "uint16"}, ValueError, "is empty"),
        (b"15496 995 13\n" * 8, {"dtype": "uint16"}, ValueError, "numbers written as text"),
        (b"[15496, 995]\r\n" * 8, {}, ValueError, "numbers written as text"),
        (bytes(40), {"dtype": "float32"}, TypeError, "integer type"),
        (bytes(40), {"dtype": "uint16", "eos": 100_257}, ValueError, "eos=100257 cannot occur"),
        (np.zeros((9, 9), int), {}, ValueError, r"int64\[9, 9\].*flat"),
        (np.zeros(9), {}, ValueError, "not a flat array of integers"),
        (np.array([1, None] * 9), {}, ValueError, "holds object"),
        (np.zeros(9, "u2"), {"dtype": "uint32"}, ValueError, "holds uint16, but dtype is uint32"),
        (b"\x93NUMPY\x01\x00\x04\x00{'(\n", {}, ValueError, "does not begin as a NumPy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files(content, options, error, message, tmp_path):
    with (tmp_path / "file").open("wb") as file:
        file.write(content) if isinstance(content, bytes) else np.save(file, content)
    with pytest.raises(error, match=message):
        djs.Tokens(tmp_path / "file", 4, **options)


def test_a_file_that_is_cut_before_or_after_it_is_opened(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10_000))
    dataset = djs.Tokens(tmp_path / "a.npy", 4)
    batches = djs.load(dataset, batch_size=4, on_error="skip", prefetch=0)
    os.truncate(tmp_path / "a.npy", 1000)
    with pytest.raises(djs.DataError, match=r"a\.npy has changed"):
        list(batches)
    with pytest.raises(ValueError, match="1,000 bytes.*promises 80,128"):
        djs.Tokens(tmp_path / "a.npy", 4)


def test_a_value_beyond_int32_is_named(tmp_path):
    np.uint32([1, 2, 3, 2**31, 5, 6, 7]).tofile(tmp_path / "a.bin")
    dataset = djs.Tokens(tmp_path / "a.bin", 2, dtype="uint32")
    with pytest.raises(djs.DataError, match=r"a\.bin, row 1.*2147483648 does not fit in int32"):
        next(djs.load(dataset, batch_size=3))
    with pytest.warns(UserWarning, match="skipped"):
        assert valid_ids(djs.load(dataset, batch_size=3, on_error="skip"), "tokens") == [1, 2, 5, 6]


def test_a_state_fits_a_copy_and_no_other_rows(tmp_path):
    def load(name, tokens, length=4, **options):
        np.save(tmp_path / name, tokens)
        return djs.load(djs.Tokens(tmp_path / name, length, **options), batch_size=2)

    state = load("a.npy", np.arange(99)).get_state()
    load("copy.npy", np.arange(99)).set_state(state)
    for other in (load("b.npy", np.arange(99)[::-1]), load("c.npy", np.arange(99), eos=1)):
        with pytest.raises(ValueError, match="dataset_(contents|recipe)"):
            other.set_state(state)


@pytest.mark.parametrize("other", ["tokens", "packed", "mapped", "shorter"])
def test_token_files_join_other_sources_as_int32(other, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(17, dtype=np.uint8))
    tokens = djs.Tokens(tmp_path / "a.npy", 4, eos=EOS)
    second = {
        "tokens": tokens[::-1],
        "packed": djs.pack({"tokens": [[300, 301], [70_000] * 3]}, 4),
        "mapped": tokens.map(dict),
        "shorter": djs.Tokens(tmp_path / "a.npy", 2, eos=EOS),
    }[other]
    for name in ("tokens", "targets"):
        expected = [sample[name] for part in (tokens, second) for sample in part]
        for got, wanted in zip(djs.concat([tokens, second]).column(name), expected, strict=True):
            np.testing.assert_array_equal(got, np.int32(wanted), strict=True)


def test_a_state_notices_equal_shards_that_changed_places(tmp_path):
    paths = [tmp_path / f"{i}.bin" for i in range(200)]
    for i, path in enumerate(paths):
        np.full(9, i, np.uint8).tofile(path)
    state = djs.load(djs.Tokens(paths, 4, dtype="uint8"), batch_size=2).get_state()
    paths[70], paths[71] = paths[71], paths[70]
    with pytest.raises(ValueError, match="dataset_contents"):
        djs.load(djs.Tokens(paths, 4, dtype="uint8"), batch_size=2).set_state(state)


def test_an_archive_is_not_taken_for_raw_tokens(tmp_path):
    np.savez(tmp_path / "a.npz", tokens=np.arange(100))
    with pytest.raises(ValueError, match=r"a \.npz file, and not flat tokens"):
        djs.Tokens(tmp_path / "a.npz", 4, dtype="uint8")


def test_many_datasets_share_one_bound_on_open_files(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    for i in range(300):
        np.full(5, i, np.uint16).tofile(tmp_path / f"{i}.bin")
    sources = [djs.Tokens(tmp_path / f"{i}.bin", 4, dtype="uint16") for i in range(300)]
    assert sorted(
        next(djs.load(djs.mix(sources), batch_size=300))["tokens"][:, 0].tolist()
    ) == list(range(300))
    assert len(os.listdir("/proc/self/fd")) < before + 150

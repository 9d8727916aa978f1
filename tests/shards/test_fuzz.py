"""Damages shards and indexes at random. The result must be right, or else a clear error."""

import io
import os
import random
import tarfile
import warnings

import numpy as np
import pytest

import dali_jax_sharding as djs
from tests.shards.writers import example, numbered_records, numbered_tar, record, write_tar

ROUNDS = int(os.environ.get("DJS_FUZZ_ROUNDS", 100))


def mutated(content, rng, *, same_size=False):
    content, at, length = (
        bytearray(content),
        rng.randrange(len(content)),
        rng.choice([1, 4, 8, 512]),
    )
    length = min(length, len(content) - at)
    match rng.randrange(4 if same_size else 7):
        case 0:
            content[at] ^= 1 << rng.randrange(8)
        case 1:
            content[at : at + length] = rng.randbytes(length)
        case 2 | 3:
            content[at : at + length] = bytes([rng.choice(b"\0\x7f\x80\xff79")]) * length
        case 4:
            del content[at:]
        case 5:
            del content[at : at + length]
        case 6:
            content[at:at] = rng.randbytes(length)
    return bytes(content)


def outcomes(dataset):
    """Lists the samples, with None for a bad one."""
    found = []
    for i in range(len(dataset)):
        dataset.name(i)
        try:
            found.append(dataset[i])
        except (ValueError, TypeError):
            found.append(None)
    return found


def resealed(tar, at):
    """Gives the header at this offset a right checksum, so that the parser goes further."""
    total = sum(tar[at : at + 148]) + 8 * 32 + sum(tar[at + 156 : at + 512])
    return tar[: at + 148] + b"%06o\0 " % total + tar[at + 156 :]


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tars(form, tmp_path):
    rng, members = random.Random(form), {f"{'é' * 30 * i}/{i}.bin": b"x" * i for i in range(4)}
    whole = write_tar(tmp_path / "whole", members, form).read_bytes()
    headers = [at for at in range(0, len(whole), 512) if whole[at + 257 : at + 262] == b"ustar"]
    whole, refused = whole[: headers[-1] + 2048], 0
    for number in range(ROUNDS):
        tar, sealed = mutated(whole, rng), number % 2
        if sealed:
            at = rng.choice(headers)
            tar = whole[: at + 100] + mutated(whole[at + 100 : at + 160], rng, same_size=True)
            tar = resealed(tar + whole[at + 160 :], at)
        (path := tmp_path / str(number) / "s.tar").parent.mkdir()
        path.write_bytes(tar)
        try:
            found = outcomes(djs.WebDataset(path))
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
            continue
        if not sealed:  # whatever is accepted, the standard library reads alike
            with tarfile.open(path) as theirs:
                expected = {theirs.extractfile(member).read() for member in theirs}
            assert len(found) >= 3  # a long name has no checksum, and may lose its extension
            assert {v for sample in found for v in sample.values()} - {None} <= expected
    assert ROUNDS / 10 < refused < ROUNDS


def test_tfrecords(tmp_path):
    rng, refused = random.Random(0), 0
    examples = [example({"n": [i, -i], "x": [i / 2], "b": [b"x" * i]}) for i in range(4)]
    whole = b"".join(map(record, examples))
    (tmp_path / "whole").write_bytes(whole)
    expected = list(djs.TFRecords(tmp_path / "whole"))
    for number in range(ROUNDS):
        (path := tmp_path / str(number) / "s").parent.mkdir()
        sealed = number % 2
        path.write_bytes(
            whole + record(mutated(examples[3], rng)) if sealed else mutated(whole, rng)
        )
        try:
            found = outcomes(djs.TFRecords(path, fields=["n"]))
        except ValueError as error:
            assert not sealed and str(path) in str(error)
            refused += 1
            continue
        for sample, original in zip(found, expected):
            assert (sample is None and not sealed) or np.array_equal(sample["n"], original["n"])
        outcomes(djs.TFRecords(path))
    assert ROUNDS / 10 < refused < ROUNDS


def test_npy_members(tmp_path):
    rng, file = random.Random(0), io.BytesIO()
    np.save(file, np.arange(6, dtype=np.int16).reshape(2, 3))
    members = {f"{i}.npy": mutated(file.getvalue(), rng) for i in range(2 * ROUNDS)}
    with warnings.catch_warnings(action="ignore"):  # NumPy's, about odd headers
        found = outcomes(djs.WebDataset(write_tar(tmp_path / "s.tar", members)))
        for sample, content in zip(found, members.values()):
            if sample:
                np.testing.assert_array_equal(sample["npy"], np.load(io.BytesIO(content)))
    assert 0 < found.count(None) < len(found)


@pytest.mark.filterwarnings("ignore:a part of the index is damaged")
@pytest.mark.parametrize(
    ("opener", "writer"), [(djs.WebDataset, numbered_tar), (djs.TFRecords, numbered_records)]
)
def test_indexes(opener, writer, tmp_path):
    rng, path, refused = random.Random(0), writer(tmp_path / "s", range(4)), 0
    for number in range(ROUNDS // 2):
        expected = list(opener(path, index_dir=(folder := tmp_path / str(number))))
        (file,) = folder.rglob("tables.bin" if number % 4 else "header.json")
        file.write_bytes(mutated(file.read_bytes(), rng, same_size=True))
        try:
            assert outcomes(opener(path, index_dir=folder)) == expected
        except djs.DataError as error:
            assert "--rebuild" in str(error)
            refused += 1
    assert refused > ROUNDS / 10

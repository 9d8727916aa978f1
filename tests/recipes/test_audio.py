import csv
import wave
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.io import wavfile

from tests.recipes import scripts

recipe = scripts.imported("audio")


def numpy_log_mel(sound):
    """Has a Hann window on each 10 ms, and triangles of equal area on Slaney's mel scale."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(sound, 200, "reflect"), 400)[::160]
    hann = np.sin(np.pi * (np.arange(400) + 0.5) / 400) ** 2
    power = np.abs(np.fft.rfft(windows * hann, 512)) ** 2
    # The scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    filters = [
        np.interp(np.fft.rfftfreq(512, 1 / 16000), [low, peak, high], [0, 2 / (high - low), 0])
        for low, peak, high in zip(edges, edges[1:], edges[2:])
    ]
    return 10 * np.log10(np.maximum(power @ np.transpose(filters), 1e-10))


def chord(seconds, rate):
    """Many tones below 3 kHz, which can be sampled at any of the rates."""
    time, rng = np.arange(round(seconds * rate)) / rate, np.random.default_rng(0)
    return sum(np.sin(2 * np.pi * tone * time + tone) for tone in rng.uniform(20, 3000, 150)) / 100


def loaded(rows):
    with open("clips.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "text"), *rows])
    (batch,) = map(jax.device_get, recipe.load_batches("clips.csv", None, 8))
    valid = np.flatnonzero(batch["valid"])
    return {int(batch["index"][i]): {name: batch[name][i] for name in batch} for i in valid}


def test_spectrograms_lengths_and_tokens_against_numpy():
    rng, texts = np.random.default_rng(0), ["007", 'a "b", c', "", "na\xefve", "1e5"]
    sounds = [rng.normal(0, 0.1, length) for length in (16000, 100_001, 479, 4321, 50)]
    for i, sound in enumerate(sounds):
        wavfile.write(f"{i}.wav", 16000, sound.astype(np.float32))
    found = loaded((f"{i}.wav", text) for i, text in enumerate(texts))
    for i, (sound, text) in enumerate(zip(sounds, texts)):
        row, expected = found[i], numpy_log_mel(sound)
        assert row["mel"].shape == (1501, 80) and row["frame_count"] == len(expected)
        np.testing.assert_allclose(row["mel"][: len(expected)], expected, atol=0.05)
        assert (row["mel"][len(expected) :] == -100).all()
        assert bytes(row["tokens"][: row["token_count"]].tolist()).decode() == text
        assert (row["tokens"][row["token_count"] :] == -1).all()


def test_other_rates_and_stereo_give_the_same_spectrogram():
    for rate in 8000, 44100:
        wavfile.write(f"{rate}.wav", rate, (32767 * chord(1, rate)).astype(np.int16))
    left = 2 * chord(1, 48000)
    wavfile.write("stereo.wav", 48000, np.float32([left, 0 * left]).T.copy())
    found = loaded([("8000.wav", "a"), ("44100.wav", "b"), ("stereo.wav", "c")])
    expected = numpy_log_mel(chord(1, 16000))
    for i in range(3):
        assert found[i]["mel"].shape == (501, 80) and found[i]["frame_count"] == 101
        # The first 50 filters are below 3 kHz. Resampling blurs a clip's two ends.
        np.testing.assert_allclose(found[i]["mel"][2:99, :50], expected[2:99, :50], atol=0.5)


def test_a_tone_above_8_khz_does_not_come_back_as_a_lower_one():
    for tone in 4000, 12000:
        sound = np.sin(2 * np.pi * tone * np.arange(48000) / 48000)
        wavfile.write(f"{tone}.wav", 48000, sound.astype(np.float32))
    found = loaded([("4000.wav", "a"), ("12000.wav", "b")])
    assert found[1]["mel"][5:95].max() < found[0]["mel"][5:95].max() - 50  # decibels


def test_bad_and_overlong_clips_are_masked():
    for name, seconds in ("good", 1), ("long", 31), ("empty", 0):
        wavfile.write(f"{name}.wav", 16000, np.zeros(16000 * seconds, np.int16))
    Path("cut.wav").write_bytes(Path("good.wav").read_bytes()[:-100])
    Path("text.wav").write_text("no sound")
    rows = [(f"{name}.wav", "a") for name in ("long", "empty", "good", "cut", "text", "missing")]
    with pytest.warns(UserWarning, match="skipped"):
        assert list(loaded([*rows, ("good.wav", "a" * 513)])) == [2]


def test_the_script_counts_the_stand_in_with_and_without_its_path():
    output, frames, tokens = scripts.run("audio"), 0, 0
    for path, text in list(csv.reader(Path("stand-ins/clips/clips.csv").read_text().splitlines()))[
        1:
    ]:
        with wave.open(f"stand-ins/clips/{path}") as file:
            frames += 1 + 100 * file.getnframes() // file.getframerate()
        tokens += len(text)
    assert output == f"40 clips, {frames} frames, {tokens} tokens\n"
    Path("stand-ins/clips/clips.csv").rename("moved.csv")
    assert scripts.run("audio", "moved.csv", "--root", "stand-ins/clips") == output

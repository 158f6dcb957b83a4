"""Whisper's features, against their definition in float64."""

import numpy as np
import pytest

from tests.support import audio


def noisy(count: int) -> np.ndarray:
    noise = np.random.default_rng(count).normal(0, 0.01, count)
    return (audio.sound(count / audio.RATE)[:, 0] + noise).astype(np.float32)


def assert_windows(samples: np.ndarray, firsts: list[int], bands: int = 80) -> None:
    wanted = audio.log_mel(samples, bands)
    windows = audio.features(audio.save(samples), firsts, config={"feature_size": bands})
    for first, window in zip(firsts, windows, strict=True):
        np.testing.assert_allclose(window, audio.window(wanted, first), atol=5e-4)


@pytest.mark.parametrize(
    "count", [1, 199, 16000, 479_799, 479_900, 480_000, 480_159, 480_160, 480_200, 480_321]
)
def test_lengths_up_to_a_window_and_just_over(count):
    assert_windows(noisy(count), [0, 2998])


@pytest.mark.parametrize("count", [959_999, 960_000, 960_170, 1_100_000])
def test_long_audio_in_windows_that_overlap(count):
    assert_windows(noisy(count), [0, 2, 3002, 3100, 5998])


def test_long_audio_in_windows_that_abut():
    assert_windows(noisy(1_000_000), [0, 3000, 6000])


def test_the_floor_comes_from_the_peak_of_the_whole_audio():
    assert_windows(np.concatenate([audio.sound(31) / 100, audio.sound(1)]), [0, 3000])


def test_128_bands():
    assert_windows(noisy(30000), [0], bands=128)


def test_silence():
    np.testing.assert_allclose(audio.features(audio.save(np.zeros(100)))[0], -1.5, atol=1e-6)


@pytest.mark.parametrize("kind", ["flac", "vorbis", "opus", "mp3"])
def test_a_long_file_is_decoded_the_same_way_twice(kind):
    file = audio.save(audio.sound(31, 8000), 8000, kind)
    wanted = audio.log_mel(audio.decode(file))
    np.testing.assert_allclose(audio.features(file)[0], wanted[:, :3000], atol=5e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"feature_extractor_type": "Wav2Vec2FeatureExtractor"}, "only WhisperFeatureExtractor"),
        ({"n_fft": 401}, "must be even"),
        ({"hop_length": 0}, '"hop_length" is 0'),
        ({"chunk_length": 10**9}, '"chunk_length" is 1000000000'),
        ({"dither": 0.1}, '"dither" is 0.1'),
    ],
)
def test_other_extractors_are_refused(config, message):
    with pytest.raises(audio.AudioError, match=message):
        audio.features(audio.save(noisy(100)), config=config)

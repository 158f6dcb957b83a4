"""Audio files become mono samples at 16 kHz, or an error that names the cause."""

import base64
import io
import struct

import numpy as np
import pytest
import soundfile

from tests.support import audio
from tests.support.audio import AudioError, decode, save, sound

CLIP = sound(3)
WAV = save(CLIP, kind="wav")


def id3(size: int) -> bytes:
    return b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(size)


def patched(file: bytes, at: int, data: bytes) -> bytes:
    return file[:at] + data + file[at + len(data) :]


def ogg_pages(file: bytes) -> list[bytes]:
    pages = []
    while file:
        size = 27 + file[26] + sum(file[27 : 27 + file[26]])
        pages.append(file[:size])
        file = file[size:]
    return pages


def with_checksum(page: bytes) -> bytes:
    crc = 0
    for byte in patched(page, 22, bytes(4)):
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return patched(page, 22, struct.pack("<I", crc))


def refused(file: bytes, message: str, **options) -> None:
    with pytest.raises(AudioError, match=f"INVALID_ARGUMENT: .*{message}"):
        decode(file, **options)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("kind", audio.KINDS)
def test_each_format_gives_the_mean_of_its_channels(kind, channels):
    file = save(sound(1.5, channels=channels), kind=kind)
    wanted = soundfile.read(io.BytesIO(file), always_2d=True)[0].mean(axis=1)
    # Lossy decoders of different versions round differently.
    np.testing.assert_allclose(decode(file), wanted, atol=1e-3 if kind == "opus" else 1e-5)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 44101, 48000, 384000])
def test_other_rates_are_resampled(rate):
    samples = decode(save(sound(2, rate), rate))
    assert len(samples) == 32000
    np.testing.assert_allclose(samples[500:-500], sound(2)[500:-500, 0], atol=1e-3)


def test_what_is_above_8_khz_does_not_alias():
    tone = np.sin(2 * np.pi * 9000 * np.arange(48000) / 48000)
    assert np.abs(decode(save(tone, 48000))[500:-500]).max() < 1e-4


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe(size):
    unknown = struct.pack("<I", size)
    streamed = patched(patched(WAV, 4, unknown), WAV.index(b"data") + 4, unknown)
    np.testing.assert_array_equal(decode(streamed), decode(WAV))


def test_a_flac_that_was_written_to_a_pipe():
    unknown = patched(save(CLIP, kind="flac"), 22, bytes(20))
    np.testing.assert_allclose(decode(unknown), CLIP[:, 0], atol=1e-4)


def test_an_ogg_recording_that_stopped_between_pages():
    file = save(sound(6), kind="opus")
    samples = decode(b"".join(ogg_pages(file)[:-1]))
    assert len(samples) > 16000
    np.testing.assert_array_equal(samples, decode(file)[: len(samples)])


def test_other_chunks_of_a_wav_are_skipped():
    odd = b"LIST" + struct.pack("<I", 5) + b"hello\0"
    np.testing.assert_array_equal(decode(WAV[:12] + odd + WAV[12:] + odd), decode(WAV))


@pytest.mark.parametrize("kind", ["mp3", "flac", "vorbis"])
def test_tags_before_and_after_are_skipped(kind):
    file = save(CLIP, kind=kind)
    np.testing.assert_array_equal(decode(id3(70000) + file + b"TAG" + bytes(125)), decode(file))


def test_mp3_files_that_were_joined_are_read_to_the_end():
    file = save(CLIP, kind="mp3")
    assert 6 <= len(decode(file + file)) / 16000 < 6.3


def test_an_mp3_that_declares_no_length_is_read_to_the_end():
    file = save(np.concatenate([CLIP, 0 * sound(9)]), kind="mp3").replace(b"Xing", bytes(4), 1)
    assert 12 <= len(decode(file)) / 16000 < 12.3
    assert 11.9 <= len(decode(file[:-10])) / 16000 < 12.3


def mp3_of_no_length(rate: int = 16000) -> bytes:
    return save(sound(3, rate), rate, "mp3").replace(b"Xing", bytes(4), 1)


@pytest.mark.parametrize(
    "trailer",
    [bytes(4096), b"LYRICSBEGIN" + b"la " * 900, np.random.default_rng(0).bytes(50000)],
    ids=["padding", "lyrics", "picture"],
)
def test_what_follows_an_mp3_of_no_length_is_skipped(trailer):
    file = mp3_of_no_length()
    np.testing.assert_array_equal(decode(file + trailer), decode(file))
    refused(file + trailer + file, "damaged")


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 22050, 44100, 48000])
def test_an_mp3_may_start_with_padding_or_within_a_frame(rate):
    file = mp3_of_no_length(rate)
    np.testing.assert_array_equal(decode(bytes(417) + file), decode(file))
    np.testing.assert_allclose(decode(file[1001:])[-16000:].std(), CLIP[-16000:].std(), rtol=0.1)


def test_an_rf64_has_the_length_that_it_declares():
    file = save(CLIP, kind="rf64")
    tagged = file + b"LIST" + struct.pack("<I", 3000) + b"x" * 3000
    np.testing.assert_allclose(decode(tagged), soundfile.read(io.BytesIO(tagged))[0], atol=1e-5)
    refused(file[: len(file) // 2], "file is cut short")
    streamed = patched(file, file.index(b"ds64") + 8, bytes(24))
    np.testing.assert_array_equal(decode(streamed), decode(file))


def test_an_mp3_in_a_wav():
    file = save(CLIP, kind="mp3")
    header = patched(WAV[:40], 20, struct.pack("<H", 0x55)) + struct.pack("<I", len(file))
    np.testing.assert_array_equal(decode(header + file), decode(file))


@pytest.mark.parametrize("kind", ["wav", "flac", "vorbis", "opus", "mp3"])
def test_cut_files_are_refused_in_silence(kind, capfd):
    file = save(CLIP, kind=kind)
    for size in 5, 20, 43, len(file) // 2, len(file) * 9 // 10:
        refused(file[:size], "file is cut short")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["flac", "vorbis", "opus", "mp3"])
def test_damaged_files_are_refused_in_silence(kind, capfd):
    file = save(sound(8), kind=kind)
    refused(patched(file, len(file) // 2, b"\x55" * 2000), "(damaged|cannot be decoded)")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "the audio file is empty"),
        (save(CLIP[:0], kind="wav"), "the WAV file has no samples"),
        (b"\0\0\0\x20ftypM4A \0\0\0\0", "M4A or MP4 format; convert it to WAV, FLAC, Ogg or MP3"),
        (b"\x1a\x45\xdf\xa3\x9f\x42\x86\x81", "WebM"),
        (id3(20) + b"\xff\xf1\x50\x80", "AAC"),
        (base64.b64encode(WAV), "base64 text"),
        (b"https://example.com/a.wav?secret", "is a URL, and onnxd fetches nothing; send"),
        (b"clips/a.wav", 'is the text "clips/a.wav"'),
        ("some words".encode("utf-16"), "is not a WAV, FLAC, Ogg or MP3 file"),
        (bytes(5000), "is not a WAV, FLAC, Ogg or MP3 file"),
        (WAV.replace(b"fmt ", b"junk"), "no valid format chunk"),
        (patched(WAV, 20, b"\x34\x12"), "the WAV file cannot be decoded"),
        (save(CLIP, 999), "sample rate is 999 Hz"),
        (save(CLIP, 400000), "sample rate is 400000 Hz"),
        (save(np.zeros((10, 65))), "has 65 channels; the most is 64"),
        *((save(np.append(CLIP, value)), "a sample is NaN") for value in (np.nan, np.inf, 1e30)),
        (2 * save(CLIP, kind="vorbis"), "several streams"),
        (save(CLIP, kind="mp3") + save(CLIP, 44100, "mp3"), "changes its sample rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(file, message):
    refused(file, message)


def test_a_missing_ogg_page_is_noticed():
    pages = ogg_pages(save(sound(6), kind="opus"))
    refused(b"".join(pages[:3] + pages[4:]), "a page is missing")


def test_a_huge_vorbis_codebook_is_refused_before_it_is_built():
    first, headers, *rest = ogg_pages(save(CLIP, kind="vorbis"))
    entries = 1 << 22
    # One dimension, ordered, and every codeword of 22 bits.
    book = 1 | entries << 16 | 1 << 40 | 21 << 41 | entries << 46
    headers = patched(headers, headers.index(b"BCV") + 3, book.to_bytes(10, "little"))
    refused(b"".join([first, with_checksum(headers), *rest]), "a Vorbis codebook is too large")


@pytest.mark.parametrize("kind", ["wav", "flac", "opus", "mp3"])
def test_the_limit_on_length_is_exact(kind):
    assert len(decode(save(CLIP, kind=kind), max_seconds=3)) == 48000
    message = "longer than the 3 seconds that --max-audio-seconds allows"
    refused(save(sound(3.01), kind=kind), message, max_seconds=3)


def test_memory_does_not_grow_with_the_length():
    twenty_minutes = save(np.zeros(1_200_000), 1000, "flac")
    audio.features(twenty_minutes, memory_budget=16 << 20)
    with pytest.raises(AudioError, match="RESOURCE_EXHAUSTED"):
        audio.features(twenty_minutes, memory_budget=1 << 20)


@pytest.mark.parametrize("kind", ["wav", "opus"])
def test_a_deadline_stops_it(kind):
    with pytest.raises(AudioError, match="DEADLINE_EXCEEDED"):
        decode(save(CLIP, kind=kind), seconds=0)

"""whisper-tiny, against transformers' greedy transcripts."""

import pytest
import soundfile

from tests.e2e.rest_client import call, onnxd
from tests.models import generator_zoo, speech_samples
from tests.support import audio
from tests.support.server import Server
from tests.support.speech import form, wav

pytestmark = pytest.mark.slow

MODEL = "whisper-tiny"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store")) as running:
        onnxd("upload", generator_zoo.folder(MODEL), server=running)
        yield running
        running.delete(MODEL)


def transcribe(server, file, **fields):
    reply = call(server, "POST", "/v1/audio/transcriptions", *form(file, **fields))
    assert reply.status == 200, reply.body
    return reply.json


def text_of(segments):
    return "".join(segment["text"] for segment in segments).lstrip()


@pytest.mark.parametrize("case", speech_samples.CASES)
def test_the_transcript_is_that_of_transformers(server, case):
    name, fields = speech_samples.CASES[case]
    samples = speech_samples.clips(generator_zoo.SPEECH)[name]
    duration = len(samples) / speech_samples.RATE
    assert (duration > 30) == (name == "long")
    expected = generator_zoo.answers(MODEL)[case]
    reply = transcribe(server, wav(samples), **fields)
    assert reply["text"] == text_of(expected)
    if "response_format" in fields:
        assert (reply["language"], reply["duration"]) == ("english", duration)
        for ours, theirs in zip(reply["segments"], expected, strict=True):
            assert ours["text"] == theirs["text"]
            for time in "start", "end":
                assert ours[time] == pytest.approx(min(theirs[time], duration))


@pytest.mark.parametrize("kind", ["wav", "flac", "vorbis", "mp3"])
def test_the_sentence_at_its_own_rate_in_each_format(server, kind):
    file = audio.save(*soundfile.read(generator_zoo.SPEECH), kind)
    # Another resampler, or a lossy codec, may change a word that the model is unsure of.
    assert "left the harbor" in transcribe(server, file)["text"]

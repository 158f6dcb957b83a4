"""The stock clients of transcription, unchanged, against a tiny Whisper on a server of our own.

It runs in the clients environment. ONNX Runtime gives the expected text.
"""

import os

# The libraries read these when they are imported.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", no_proxy="127.0.0.1")

import openai
import pytest
from huggingface_hub import InferenceClient

from tests.support import tiny_generators
from tests.support.server import Server
from tests.support.speech import SpeechOracle, clip

pytestmark = pytest.mark.slow

KEY = "inference-token-for-tests"
CLIP = clip(3)
ASK = {"model": "openai/whisper", "file": ("a.wav", CLIP.file)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def oracle(store):
    return SpeechOracle(tiny_generators.whisper(store / "whisper" / "1", seed=4))


@pytest.fixture(scope="module")
def url(store, oracle):
    with Server(store, env={"ONNXD_INFERENCE_TOKEN": KEY}, token=KEY) as server:
        yield f"http://{server.http_address}"


class TestOpenAi:
    @pytest.fixture
    def create(self, url):
        with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
            yield client.audio.transcriptions.create

    def test_a_transcript(self, create, oracle):
        assert create(**ASK).text == oracle.transcribe(CLIP.samples).text

    def test_text_with_a_language_and_a_prompt(self, create, oracle):
        options = {"language": "de", "prompt": "the sea"}
        text = create(**ASK, **options, response_format="text", temperature=0, stream=False)
        assert text == oracle.transcribe(CLIP.samples, **options).text + "\n"

    def test_segments(self, create, oracle):
        reply = create(**ASK, response_format="verbose_json", timestamp_granularities=["segment"])
        expected = oracle.transcribe(CLIP.samples, timestamps=True)
        assert (reply.text, reply.duration) == (expected.text, 3)
        assert [segment.to_dict() for segment in reply.segments] == expected.segments

    @pytest.mark.parametrize(("kind", "start"), [("srt", "1\n00:00:0"), ("vtt", "WEBVTT\n\n00:")])
    def test_subtitles(self, create, kind, start):
        assert create(**ASK, response_format=kind).startswith(start)

    @pytest.mark.parametrize("options", [{"timestamp_granularities": ["word"]}, {"stream": True}])
    def test_what_is_not_supported_is_refused(self, create, options):
        with pytest.raises(openai.BadRequestError, match="onnxd supports only"):
            create(**ASK, **options)


class TestHuggingFace:
    @pytest.fixture
    def recognize(self, url):
        return InferenceClient(f"{url}/models/whisper", token=KEY).automatic_speech_recognition

    def test_a_transcript(self, recognize, oracle):
        assert recognize(CLIP.file).text == oracle.transcribe(CLIP.samples).text

    def test_chunks(self, recognize, oracle):
        chunks = recognize(CLIP.file, extra_body={"return_timestamps": True}).chunks
        assert [(chunk.text, *chunk.timestamp) for chunk in chunks] == [
            (segment["text"], segment["start"], segment["end"])
            for segment in oracle.transcribe(CLIP.samples, timestamps=True).segments
        ]

"""A tiny Whisper through each route that takes speech."""

import base64
import functools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.rest_client import call, onnxd
from tests.support import audio, tiny_generators
from tests.support.server import request
from tests.support.speech import SpeechOracle, clip, form

SHORT, LONG = clip(3), clip(70, seed=1)
NAMES = {"en": "english", "zh": "chinese", "de": "german", "fr": "french"}
# With these seeds, the long clip's windows end in every way: within a segment, after one, and at
# the token limit.
MODELS = {
    "whisper": {"seed": 3},
    "pair": {"seed": 4, "merged": False},
    "english": {"multilingual": False},
    "narrow": {"context": 16},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    return {name: tiny_generators.whisper(root / name, **more) for name, more in MODELS.items()}


@pytest.fixture(scope="module")
def served(server, folders):
    for folder in folders.values():
        onnxd("upload", folder, server=server)
    return server


@pytest.fixture(scope="module")
def wanted(folders):
    @functools.cache
    def transcript(model="whisper", long=False, **options):
        samples = (LONG if long else SHORT).samples
        return SpeechOracle(folders[model]).transcribe(samples, **options)

    return transcript


def send(server, file=SHORT.file, model="whisper", **fields):
    return call(server, "POST", "/v1/audio/transcriptions", *form(file, model=model, **fields))


def transcribe(server, *file, **fields):
    reply = send(server, *file, **fields)
    assert reply.status == 200, reply.body
    return reply


def assert_refused(reply, words):
    assert reply.status == 400, reply.body
    assert words in reply.json["error"]["message"]


def audio_input(file):
    return {"audio": np.array([file], object)}


def edit(path, **members):
    path.write_text(json.dumps(json.loads(path.read_text()) | members))


@pytest.mark.parametrize("model", MODELS)
def test_a_short_clip(served, wanted, model):
    assert transcribe(served, model=model).json == {"text": wanted(model).text}


@pytest.mark.parametrize("model", MODELS)
def test_long_audio_goes_window_by_window(served, wanted, model):
    expected = wanted(model, long=True)
    assert transcribe(served, LONG.file, model=model, response_format="verbose_json").json == {
        "task": "transcribe",
        "language": NAMES[expected.language],
        "duration": 70,
        "text": expected.text,
        "segments": expected.segments,
    }
    assert transcribe(served, LONG.file, model=model).json == {"text": expected.text}


def test_the_long_clip_has_windows_that_overlap_and_windows_that_abut(wanted):
    steps = np.concatenate([np.diff(wanted(model, long=True).windows) for model in MODELS])
    assert steps.min() < steps.max() == audio.WINDOW


@pytest.mark.parametrize(
    ("given", "code"), [("de", "de"), ("French", "fr"), ("en-GB", "en"), ("mandarin", "zh")]
)
def test_a_language_by_its_code_or_name(served, wanted, given, code):
    reply = transcribe(served, language=given, response_format="verbose_json").json
    assert reply["language"] == NAMES[code]
    assert reply["segments"] == wanted(language=code, timestamps=True).segments


def test_the_language_that_a_model_was_tuned_for_is_the_default(start, tmp_path, wanted):
    code = "de" if wanted().language == "fr" else "fr"
    named, forced = (
        tiny_generators.whisper(tmp_path / name, seed=3) for name in ("named", "forced")
    )
    token = SpeechOracle(forced).config["lang_to_id"][f"<|{code}|>"]
    edit(named / "generation_config.json", language=NAMES[code])
    edit(forced / "generation_config.json", forced_decoder_ids=[[1, token]])
    server = start()
    for folder in named, forced:
        onnxd("upload", folder, server=server)
        assert transcribe(server, model=folder.name).json["text"] == wanted(language=code).text


@pytest.mark.parametrize(("prompt", "truncated"), [("12", None), ("the sea " * 200 + "sky", "1")])
def test_a_prompt_of_which_the_end_counts(served, wanted, prompt, truncated):
    reply = transcribe(served, prompt=prompt)
    assert reply.json["text"] == wanted(prompt=prompt).text != wanted().text
    assert reply.headers["Onnxd-Truncated"] == truncated


def test_temperature_samples_and_a_seed_repeats_it(served, wanted):
    assert transcribe(served, temperature=0).json["text"] == wanted().text
    texts = [transcribe(served, temperature=0.9, seed=seed).json["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_plain_text(served, wanted):
    reply = transcribe(served, response_format="text")
    assert reply.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert reply.body.decode() == wanted().text + "\n"


@pytest.mark.parametrize(("kind", "separator"), [("srt", ","), ("vtt", ".")])
def test_subtitles(served, wanted, kind, separator):
    def clock(seconds):
        return f"00:{seconds // 60:02.0f}:{seconds % 60:06.3f}".replace(".", separator)

    blocks = ["WEBVTT"] if kind == "vtt" else []
    for segment in wanted(long=True).segments:
        if text := segment["text"].strip().replace("\n", " "):
            number = f"{len(blocks) + 1}\n" if kind == "srt" else ""
            blocks.append(f"{number}{clock(segment['start'])} --> {clock(segment['end'])}\n{text}")
    body = transcribe(served, LONG.file, response_format=kind).body.decode()
    assert body == "".join(f"{block}\n\n" for block in blocks)


def test_a_compressed_file(served, wanted):
    flac = audio.save((SHORT.samples * 32768).astype(np.int16), kind="flac")
    assert transcribe(served, flac).json["text"] == wanted().text


def test_requests_among_others_give_the_same_text(served, wanted):
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda c: transcribe(served, c.file), 3 * [LONG, SHORT]))
    assert [reply.json["text"] for reply in replies] == 3 * [wanted(long=True).text, wanted().text]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"file": None}, 'no field "file"'),
        ({"file": b""}, "the audio file is empty"),
        ({"file": LONG.file[:-9999]}, "the WAV file is cut short"),
        ({"file": b"\0\0\0\x20ftypM4A "}, "M4A"),
        ({"response_format": "diarized_json"}, "expected json, text, srt, vtt or verbose_json"),
        ({"timestamp_granularities[]": "word"}, 'supports only "segment"'),
        ({"stream": "true"}, '"stream"'),
        ({"include[]": "logprobs"}, '"include[]" is not supported'),
        ({"task": "translate"}, 'supports only "transcribe"'),
        ({"stop": "x"}, '"stop" is not supported'),
        ({"temperature": "warm"}, '"temperature"'),
        ({"language": "Klingon"}, "one of: de, en, fr, zh"),
        ({"model": "english", "language": "de"}, "knows only English"),
        ({"prompt": "a <|endoftext|>"}, 'special token "<|endoftext|>"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(served, fields, words):
    assert_refused(send(served, **fields), words)


def test_bodies_that_are_no_whole_form(served):
    body, headers = form(SHORT.file, model="whisper")
    path = "/v1/audio/transcriptions"
    assert_refused(call(served, "POST", path, body[:-12], headers), "closing boundary")
    assert_refused(call(served, "POST", path, {"model": "whisper"}), "multipart/form-data")


def test_the_limit_on_length_and_the_choice_of_the_only_model(start, folders, wanted):
    server = start("--max-audio-seconds=60")
    onnxd("upload", folders["whisper"], server=server)
    assert transcribe(server, model="").json["text"] == wanted().text
    assert_refused(send(server, LONG.file), "the 60 seconds that --max-audio-seconds allows")


def test_grpc_takes_the_file_itself(served, wanted):
    outputs = served.infer("pair", audio_input(SHORT.file))
    assert {name: value.tolist() for name, value in outputs.items()} == {
        "text_output": [wanted("pair").text.encode()],
        "finish_reason": [b"stop"],
    }
    parameters = {"language": "de", "return_timestamps": True}
    (transcript,) = served.infer("whisper", audio_input(SHORT.file), parameters=parameters)[
        "transcript"
    ]
    assert json.loads(transcript)["segments"] == wanted(language="de", timestamps=True).segments


def test_a_stream_gives_the_text_window_by_window(served, wanted):
    message = request(
        "ModelStreamInfer",
        model_name="pair",
        parameters={"stream": {"bool_param": True}},
        inputs=[{"name": "audio", "datatype": "BYTES", "shape": [1]}],
        # Each element of BYTES follows its length.
        raw_input_contents=[len(LONG.file).to_bytes(4, "little") + LONG.file],
    )
    replies = served.rpc("ModelStreamInfer")(iter([message]))
    pieces = [reply.infer_response.raw_output_contents[0][4:].decode() for reply in replies]
    expected = wanted("pair", long=True)
    assert (len(pieces), "".join(pieces)) == (len(expected.windows), expected.text)


def test_a_transcript_that_fills_the_context_says_so(served):
    assert served.infer("narrow", audio_input(SHORT.file))["finish_reason"][0] == b"length"


def test_two_files_in_one_request_are_refused(served):
    with pytest.raises(InferenceServerException, match="expected one element"):
        served.infer("whisper", {"audio": np.array([SHORT.file] * 2, object)})


def test_v2_json_takes_base64(served, wanted):
    data = [base64.b64encode(SHORT.file).decode()]
    body = {"inputs": [{"name": "audio", "datatype": "BYTES", "shape": [1], "data": data}]}
    reply = call(served, "POST", "/v2/models/whisper/infer", body)
    assert reply.json["outputs"][0]["data"] == [wanted().text]


def test_the_hubs_route(served, wanted):
    assert call(served, "POST", "/models/whisper", SHORT.file).json == {"text": wanted().text}
    parameters = {"return_timestamps": True, "generate_kwargs": {"language": "de"}}
    body = {"inputs": base64.b64encode(SHORT.file).decode(), "parameters": parameters}
    expected = wanted(language="de", timestamps=True)
    chunks = [{"text": s["text"], "timestamp": [s["start"], s["end"]]} for s in expected.segments]
    reply = call(served, "POST", "/models/whisper", body)
    assert reply.json == {"text": expected.text, "chunks": chunks}
    parameters["return_timestamps"] = "word"
    call(served, "POST", "/models/whisper", body).assert_error(400, "return_timestamps")


@pytest.mark.parametrize(
    ("file", "members", "words"),
    [
        ("preprocessor_config.json", {"feature_size": 128}, "takes 80 mel bands"),
        ("generation_config.json", {"no_timestamps_token_id": None}, "no_timestamps_token_id"),
        ("generation_config.json", {"lang_to_id": {"<|en|>": 10**6}}, "expected a token id"),
    ],
)
def test_a_fault_in_a_file_is_a_finding(tmp_path, file, members, words):
    folder = tiny_generators.whisper(tmp_path / "faulty")
    edit(folder / file, **members)
    assert words in " ".join(onnxd("check", folder, code=1).stdout.split())

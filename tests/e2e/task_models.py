"""Tiny model folders with each task, as exporters write them, and NumPy's answers for them.

Each function gives the folder's files by their paths, for `write_files` or `add_folder`.
"""

import io
import json
import string
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image
from tokenizers import BertWordPieceTokenizer

from tests.support.server import Server

Folder = dict[str, Any]

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "on",
    "mat",
    "bird",
    "sings",
    "query",
    "passage",
    "rome",
    "ada",
    "loves",
]
VOCABULARY = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *".,:!?"],
    *[prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase[1:]],
    "##a",
]
TOKENIZER = BertWordPieceTokenizer({token: i for i, token in enumerate(VOCABULARY)})
SIZE = 8
POSITIONS = 24
SIDE = 8
SENTIMENTS = ["NEGATIVE", "NEUTRAL", "POSITIVE"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
COLOURS = ["red", "green", "blue", "grey", "black", "white", "pink"]

_random = np.random.default_rng(7)
WEIGHTS = {
    name: _random.normal(size=shape).astype(np.float32)
    for name, shape in {
        "words": (len(VOCABULARY), SIZE),
        "types": (2, SIZE),
        "places": (POSITIONS, SIZE),
        "sentiments": (SIZE, len(SENTIMENTS)),
        "relevance": (SIZE, 1),
        "tags": (SIZE, len(TAGS)),
        "colours": (3 * SIDE * SIDE, len(COLOURS)),
    }.items()
}


def _graph(signature: str, body: str) -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> tiny {signature} {{ {body} }}'
    )
    used = {name for node in model.graph.node for name in node.input}
    for name in sorted(used & WEIGHTS.keys()):
        model.graph.initializer.append(numpy_helper.from_array(WEIGHTS[name], name))
    return model


def encoder(
    outputs: str, head: str = "", batch: str | int = "N", length: str | int = "L"
) -> onnx.ModelProto:
    """Each token's vector depends on its id, type and position, and on all unmasked tokens."""
    inputs = ", ".join(
        f"int64[{batch},{length}] {name}"
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    return _graph(
        f"({inputs}) => ({outputs})",
        f"""
        zero = Constant<value_ints = [0]>()
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        length = Shape<start = 1>(input_ids)
        by_place = Slice(places, zero, length)
        by_word = Gather(words, input_ids)
        by_type = Gather(types, token_type_ids)
        own = Sum(by_word, by_type, by_place)
        flat_mask = Cast<to = 1>(attention_mask)
        mask = Unsqueeze(flat_mask, two)
        kept = Mul(own, mask)
        total = ReduceSum(kept, one)
        count = ReduceSum(mask, one)
        context = Div(total, count)
        mixed = Add(own, context)
        last_hidden_state = Tanh(mixed)
        {head}
        """,
    )


def token_vectors(text: str, pair: str | None = None, ids: list[int] | None = None) -> np.ndarray:
    """What `encoder` computes. `ids` stands in for the text."""
    encoding = TOKENIZER.encode(text, pair)
    types = encoding.type_ids if ids is None else [0] * len(ids)
    ids = encoding.ids if ids is None else ids
    own = WEIGHTS["words"][ids] + WEIGHTS["types"][types] + WEIGHTS["places"][: len(ids)]
    return np.tanh(own + own.mean(0))


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def embedding_of(text: str) -> np.ndarray:
    return unit(token_vectors(text).mean(0))


def sentiment_of(text: str, pair: str | None = None) -> np.ndarray:
    return softmax(token_vectors(text, pair)[0] @ WEIGHTS["sentiments"])


def relevance_logit(query: str, text: str) -> float:
    return float(token_vectors(query, text)[0] @ WEIGHTS["relevance"][:, 0])


def _config(architecture: str, labels: list[str] | None = None, **more: Any) -> str:
    config = {"architectures": [architecture], **more}
    if labels:
        config["id2label"] = dict(enumerate(labels))
    return json.dumps(config)


def _text_folder(
    model: onnx.ModelProto, architecture: str, labels: list[str] | None = None
) -> Folder:
    return {
        "model.onnx": model,
        "config.json": _config(architecture, labels, max_position_embeddings=POSITIONS),
        "tokenizer.json": TOKENIZER.to_str(),
        "tokenizer_config.json": '{"model_max_length": 1000000000000000019884624838656}',
    }


def modules_json(*types: str) -> str:
    return json.dumps(
        [
            {"path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
            for i, name in enumerate(["Transformer", *types])
        ]
    )


def embedder(**dimensions: Any) -> Folder:
    model = encoder(f"float[N,L,{SIZE}] last_hidden_state", **dimensions)
    return _text_folder(model, "BertModel") | {
        "modules.json": modules_json("Pooling", "Normalize"),
        "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
        "sentence_bert_config.json": '{"max_seq_length": 16}',
    }


def _sequence_classifier(weights: str, labels: list[str]) -> Folder:
    head = f"""first = Constant<value_int = 0>()
        cls = Gather<axis = 1>(last_hidden_state, first)
        logits = MatMul(cls, {weights})"""
    model = encoder(f"float[N,{len(labels)}] logits", head)
    return _text_folder(model, "BertForSequenceClassification", labels)


def classifier() -> Folder:
    return _sequence_classifier("sentiments", SENTIMENTS)


def reranker() -> Folder:
    return _sequence_classifier("relevance", ["LABEL_0"])


def tagger(tags_by_token: dict[str, str] | None = None) -> Folder:
    """With `tags_by_token`, a token's logits are log(0.6) for its tag, or "O", and log(0.1)."""
    head = "logits = MatMul(last_hidden_state, tags)"
    if tags_by_token:
        head = "logits = Gather(table, input_ids)"
    model = encoder(f"float[N,L,{len(TAGS)}] logits", head)
    if tags_by_token:
        chosen = [TAGS.index(tags_by_token.get(token, "O")) for token in VOCABULARY]
        table = np.log(0.1 + 0.5 * np.eye(len(TAGS), dtype=np.float32)[chosen])
        model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return _text_folder(model, "BertForTokenClassification", TAGS)


_PREPROCESSOR = json.dumps({"image_processor_type": "ViTImageProcessor", "size": SIDE})


def image_classifier(input_name: str = "pixel_values") -> Folder:
    model = _graph(
        f"(float[N,3,{SIDE},{SIDE}] {input_name}) => (float[N,{len(COLOURS)}] logits)",
        f"flat = Flatten({input_name}) logits = MatMul(flat, colours)",
    )
    return {
        "model.onnx": model,
        "config.json": _config("ViTForImageClassification", COLOURS),
        "preprocessor_config.json": _PREPROCESSOR,
    }


def colours_of(file: bytes) -> np.ndarray:
    image = (
        Image.open(io.BytesIO(file)).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    )
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1
    return softmax(pixels.ravel() @ WEIGHTS["colours"])


def detector() -> Folder:
    """In any image: a cat at 0.75, centred and half as large, and a dog at 0.25 at the top left."""
    logits = ", ".join(map(str, np.log([0.75, 0.125, 0.125, 0.125, 0.25, 0.625])))
    model = _graph(
        "(float[N,3,H,W] pixel_values, int64[N,H,W] pixel_mask)"
        " => (float[1,2,3] logits, float[1,2,4] pred_boxes)",
        f"""logits = Constant<value = float[1,2,3] {{{logits}}}>()
        boxes = Constant<value = float[1,2,4] {{0.5, 0.5, 0.5, 0.5, 0.125, 0.125, 0.25, 0.25}}>()
        least = ReduceMin(pixel_mask)
        scale = Cast<to = 1>(least)
        pred_boxes = Mul(boxes, scale)""",
    )
    return {
        "model.onnx": model,
        "config.json": _config("DetrForObjectDetection", ["cat", "dog"]),
        "preprocessor_config.json": _PREPROCESSOR,
    }


def photo(width: int = 40, height: int = 24, seed: int = 0, kind: str = "PNG") -> bytes:
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def add_folder(server: Server, name: str, files: Folder, **settings: Any) -> int:
    """Uploads a folder that must be accepted. `settings` go into onnxd.json."""
    others = {path: content for path, content in files.items() if path != "model.onnx"}
    if settings:
        others["onnxd.json"] = json.dumps(settings)
    return server.add(name, files["model.onnx"], others)

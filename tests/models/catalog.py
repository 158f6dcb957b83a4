"""The models of `make test-models` and `make bench`. None is committed: each is built on demand."""

from dataclasses import dataclass

# Errors are measured as a share of the largest value of the expected output.
FLOAT_TOLERANCE = 1e-4
# A value that lands between two 8-bit steps may round either way, and later layers amplify that.
QUANTIZED_TOLERANCE = 5e-2
# MatMulNBits at accuracy_level 4, against outputs in float32. ONNX Runtime's own are 6% off.
INT8_ACTIVATIONS_TOLERANCE = 0.15
# ONNX Runtime rounds some activations of a float16 model, and onnxd does not.
HALF_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Recipe:
    description: str
    builder: str  # "module.function" under builders/, called with the model's path and `arguments`.
    arguments: tuple[str, ...] = ()
    tolerance: float = FLOAT_TOLERANCE
    # For a model on which ONNX Runtime's own rounding would use up most of the tolerance.
    expected_in_float64: bool = False


TIMM_ARCHITECTURES = (
    "efficientnet_b0",
    "mobilenetv3_large_100",
    "densenet121",
    "regnety_008",
    "resnext50_32x4d",
    "convnext_tiny",
    "inception_v3",
    "swin_tiny_patch4_window7_224",
)
# No profile of these may guide a change, so that they show whether the engine's speed is general.
UNTUNED_ARCHITECTURES = (
    "ghostnet_100",
    "mixnet_s",
    "mnasnet_100",
    "rexnet_100",
    "seresnet50",
    "repvgg_a2",
    "dla34",
    "xception41",
    "mobilevit_s",
    "poolformer_s12",
)

CATALOG = {
    "resnet50": Recipe("timm/resnet50.a1_in1k", "vision.pretrained", ("resnet50.a1_in1k",)),
    "minilm": Recipe("Xenova/all-MiniLM-L6-v2, as published", "text.minilm"),
    "mobilenetv2": Recipe("MobileNetV2, seeded, opset 17", "vision.mobilenet"),
    "resnet50v2-labels": Recipe("ResNet-50 V2, seeded, string labels", "vision.labelled_resnet"),
    "mobilenetv2-labels": Recipe("MobileNetV2, seeded, string labels", "vision.labelled_mobilenet"),
    "vgg16": Recipe("VGG-16, seeded, 528 MB", "vision.vgg"),
    "tiny-yolo": Recipe("Tiny YOLO v2, seeded", "vision.tiny_yolo"),
    "dcgan": Recipe("DCGAN generator with noise and class inputs, seeded", "vision.dcgan"),
    "bert-small": Recipe("BERT of MiniLM's size, seeded, opset 17", "text.small_bert"),
    "resnet18": Recipe("timm/resnet18.a1_in1k", "vision.pretrained", ("resnet18.a1_in1k",)),
    "vit-b": Recipe("google/vit-base-patch16-224, TorchScript exporter", "vision.vit", ("script",)),
    "distilgpt2": Recipe("distilbert/distilgpt2 with its key-value cache", "text.distilgpt2"),
    "smollm2": Recipe(
        "SmolLM2-135M-Instruct from GenAI's builder", "genai.smollm2", ("smollm2-genai",)
    ),
    "smollm2-int4": Recipe(
        "SmolLM2-135M-Instruct with 4-bit weights",
        "genai.smollm2",
        ("smollm2-int4",),
        INT8_ACTIVATIONS_TOLERANCE,
    ),
    "minilm-int8": Recipe(
        "MiniLM, dynamically quantized", "optimized.dynamic", ("minilm",), QUANTIZED_TOLERANCE
    ),
    "resnet50-int8": Recipe(
        "ResNet-50, statically quantized, QDQ form",
        "optimized.static",
        ("resnet50", "QDQ"),
        QUANTIZED_TOLERANCE,
    ),
    "mobilenetv2-int8": Recipe(
        "MobileNetV2, statically quantized, QDQ form",
        "optimized.static",
        ("mobilenetv2", "QDQ"),
        # On one sample, ONNX Runtime's own results with and without fusions differ by 9%.
        2 * QUANTIZED_TOLERANCE,
    ),
    "lstm": Recipe("Two-layer LSTM of 256 units, seeded", "text.lstm"),
    "gbdt-500": Recipe("XGBoost, 500 trees of depth 6", "classical.large_boosting"),
    "lightgbm-500": Recipe("LightGBM, 500 trees of 31 leaves", "classical.large_lightgbm"),
    "vit-b-dynamo": Recipe(
        "google/vit-base-patch16-224, dynamo exporter", "vision.vit", ("dynamo",)
    ),
    "detr": Recipe("facebook/detr-resnet-50, TorchScript exporter", "vision.detr", ("script",)),
    "detr-dynamo": Recipe("facebook/detr-resnet-50, dynamo exporter", "vision.detr", ("dynamo",)),
    "distilbert": Recipe("DistilBERT SST-2, TorchScript exporter", "text.distilbert", ("script",)),
    "distilbert-dynamo": Recipe(
        "DistilBERT SST-2, dynamo exporter", "text.distilbert", ("dynamo",)
    ),
    "whisper-encoder": Recipe("openai/whisper-tiny's encoder", "speech.whisper_encoder"),
    "whisper-decoder": Recipe("openai/whisper-tiny's decoder", "speech.whisper_decoder"),
    "piper": Recipe(
        "Piper's ljspeech-medium voice, its noise scaled to 0",
        "speech.piper",
        expected_in_float64=True,
    ),
    "silero-vad": Recipe("Silero VAD, from the silero-vad package", "speech.silero"),
    "minilm-optimized": Recipe(
        "MiniLM after ONNX Runtime's transformer optimizer", "optimized.fused", ("minilm",)
    ),
    "minilm-fp16": Recipe(
        "MiniLM converted to float16", "optimized.float16", ("minilm", "convert"), HALF_TOLERANCE
    ),
    "minilm-fp16-io32": Recipe(
        "MiniLM converted to float16, with float32 outputs",
        "optimized.float16",
        ("minilm", "keep"),
        HALF_TOLERANCE,
    ),
    "minilm-half": Recipe(
        "MiniLM after half(), TorchScript exporter", "text.half_minilm", ("script",), HALF_TOLERANCE
    ),
    "minilm-half-dynamo": Recipe(
        "MiniLM after half(), dynamo exporter", "text.half_minilm", ("dynamo",), HALF_TOLERANCE
    ),
    "resnet18-qlinear": Recipe(
        "ResNet-18, statically quantized, QLinear operators",
        "optimized.static",
        ("resnet18", "QOperator"),
        QUANTIZED_TOLERANCE,
    ),
    "keras-cnn": Recipe("Keras CNN through tf2onnx, seeded", "tf.cnn"),
    "keras-lstm": Recipe("Keras LSTM through tf2onnx, seeded", "tf.lstm"),
    "sklearn-pipeline": Recipe("Pipeline on string and numeric columns", "classical.pipeline"),
    "sklearn-forest": Recipe("Random forest", "classical.forest"),
    "sklearn-svm": Recipe("RBF support vector classifier", "classical.svm"),
    "sklearn-text": Recipe("TF-IDF and logistic regression", "classical.text"),
    "xgboost": Recipe("XGBoost classifier", "classical.xgboost_classifier"),
    "lightgbm": Recipe("LightGBM classifier", "classical.lightgbm_classifier"),
    "over-2gb": Recipe("Perceptron with 2.4 GB of external data, seeded", "large.perceptron"),
} | {
    name: Recipe(f"timm's {name}, seeded", "vision.seeded_timm", (name,))
    for name in TIMM_ARCHITECTURES + UNTUNED_ARCHITECTURES
}

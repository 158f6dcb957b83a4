"""A small text encoder in the shape of BERT's exports, and requests for it."""

import numpy as np
import onnx

from tests.support import engine

WIDTH, HEADS, WORDS, POSITIONS = 32, 4, 50, 600
LAYERS = 2
# Queries, keys, values, the attention's output and two feed-forward matmuls, and then the pooler.
MATMULS = 6 * LAYERS + 1

EMBEDDINGS = """
    words = Gather (word_table, input_ids)
    sizes = Shape (input_ids)
    length = Gather (sizes, one)
    indices = Range (zero, length, one)
    positions = Gather (position_table, indices)
    embedded = Add (words, positions)
    x0 = LayerNormalization (embedded, gain, shift)
    seen = Cast <to = 1> (attention_mask)
    unseen = Sub (unit, seen)
    penalty = Mul (unseen, lowest)
    mask = Unsqueeze (penalty, middle_axes)
"""
# @ stands for the layer's number.
PROJECTION = """
    {0}m@ = MatMul (x@, {0}_weights@)
    {0}b@ = Add ({0}m@, shift)
    {0}h@ = Reshape ({0}b@, by_head)
    {0}@ = Transpose <perm = {1}> ({0}h@)
"""
ATTENTION = (
    PROJECTION.format("q", [0, 2, 1, 3])
    + PROJECTION.format("k", [0, 2, 3, 1])
    + PROJECTION.format("v", [0, 2, 1, 3])
    + """
    scores@ = MatMul (q@, k@)
    masked@ = Add (scores@, mask)
    shares@ = Softmax (masked@)
    heads@ = MatMul (shares@, v@)
    turned@ = Transpose <perm = [0, 2, 1, 3]> (heads@)
    context@ = Reshape (turned@, by_token)
    """
)
OPTIMIZED_ATTENTION = f"""
    flags@ = Cast <to = 6> (attention_mask)
    context@ = com.microsoft.Attention <num_heads = {HEADS}> (x@, qkv_weights@, qkv_bias, flags@)
"""
FEED_FORWARD = """
    mixed@ = MatMul (context@, o_weights@)
    sum@ = Add (mixed@, x@)
    normal@ = LayerNormalization (sum@, gain, shift)
    wide@ = MatMul (normal@, up_weights@)
    active@ = Gelu (wide@)
    narrow@ = MatMul (active@, down_weights@)
    total@ = Add (narrow@, normal@)
"""


def encoder(attention: str = ATTENTION, inner: int = 70) -> onnx.ModelProto:
    """Has the outputs `hidden` and `pooled`. `inner` is the feed-forward block's width."""
    random = np.random.default_rng(0)

    def drawn(*shape: int) -> np.ndarray:
        return random.normal(0, 0.2, shape).astype(np.float32)

    constants = {
        "word_table": drawn(WORDS, WIDTH),
        "position_table": drawn(POSITIONS, WIDTH),
        "gain": 1 + drawn(WIDTH),
        "shift": drawn(WIDTH),
        "qkv_bias": drawn(3 * WIDTH),
        "pooler": drawn(WIDTH, WIDTH),
        "zero": np.int64(0),
        "one": np.int64(1),
        "unit": np.float32(1),
        "lowest": np.finfo(np.float32).min,
        "middle_axes": np.array([1, 2]),
        "by_head": np.array([0, 0, HEADS, WIDTH // HEADS]),
        "by_token": np.array([0, 0, WIDTH]),
    }
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH))
    shapes |= {"qkv": (WIDTH, 3 * WIDTH), "up": (WIDTH, inner), "down": (inner, WIDTH)}
    nodes = EMBEDDINGS
    for layer in range(LAYERS):
        constants |= {f"{name}_weights{layer}": drawn(*shape) for name, shape in shapes.items()}
        nodes += (attention + FEED_FORWARD).replace("@", str(layer))
        result = f"x{layer + 1}" if layer + 1 < LAYERS else "hidden"
        nodes += f"{result} = LayerNormalization (total{layer}, gain, shift)"
    graph = f"""
        g (int64[N,L] input_ids, int64[N,L] attention_mask)
            => (float[N,L,{WIDTH}] hidden, float[N,{WIDTH}] pooled) {{
            {nodes}
            first = Gather <axis = 1> (hidden, zero)
            dense = Gemm (first, pooler, shift)
            pooled = Tanh (dense)
        }}"""
    return engine.text_model(graph, 20, {k: v for k, v in constants.items() if k in graph})


def sentences(*lengths: int) -> engine.Inputs:
    """One request. Its sentences are padded to the longest."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(lengths).integers(0, WORDS, mask.shape)
    return {"input_ids": ids, "attention_mask": mask}

"""Turns a seed into a case: one pattern, with a few random steps before and after it.

To cover a new rewrite rule, add its pattern to RECIPES.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tests.differential import image_patterns, quantized_patterns, tensor_patterns
from tests.differential.builder import Builder, Discarded, Step, Value
from tests.differential.case import Case
from tests.differential.image_steps import IMAGE_STEPS
from tests.differential.steps import TENSOR_STEPS


def tensor(g: Builder) -> Value:
    shape = [g.dim(1, 1, 2, 2, 3, 3, 5, 7) for _ in range(g.pick(0, 1, 2, 2, 3, 3, 4))]
    if shape and g.chance(0.7):
        shape[-1] = g.pick(1, 4, 8, 17, 40)
    return g.input(shape)


def image(g: Builder) -> Value:
    rank, extents = g.pick((1, (1, 9, 40)), *[(2, (1, 4, 7, 12, 19))] * 4, (3, (2, 3, 6)))
    spatial = [g.dim(*extents, may_be_empty=False) for _ in range(rank)]
    return g.input([g.dim(1, 1, 2, 3), g.pick(1, 3, 4, 8, 13, 32), *spatial])


def tensor_or_image(g: Builder) -> Value:
    return tensor(g) if g.chance() else image(g)


def _try_steps(g: Builder, x: Value, steps: Sequence[Step], count: int) -> Value:
    for step in g.picks(count, *steps):
        kept = len(g.nodes)
        try:
            x = step(g, x)
        except Discarded:
            del g.nodes[kept:]
    return x


def tensor_chain(g: Builder, x: Value) -> Value:
    return _try_steps(g, g.pick(*TENSOR_STEPS)(g, x), TENSOR_STEPS, g.random.randint(0, 4))


def image_chain(g: Builder, x: Value) -> Value:
    return _try_steps(g, g.pick(*IMAGE_STEPS)(g, x), IMAGE_STEPS, g.random.randint(0, 4))


@dataclass
class Recipe:
    start: Callable[[Builder], Value]
    pattern: Step
    float32_only: bool = False


FLOAT_TYPES = [np.float32] * 13 + [np.float16, np.float16, np.float64]

RECIPES = [
    Recipe(tensor, tensor_chain),
    Recipe(tensor, tensor_chain),
    Recipe(image, image_chain),
    Recipe(image, image_chain),
    Recipe(tensor, tensor_patterns.no_ops),
    Recipe(tensor, tensor_patterns.no_ops),
    Recipe(tensor, tensor_patterns.integers, float32_only=True),
    Recipe(tensor, tensor_patterns.gelu),
    Recipe(tensor, tensor_patterns.gelu_tanh),
    Recipe(tensor, tensor_patterns.swish),
    Recipe(tensor, tensor_patterns.layer_norm),
    Recipe(tensor, tensor_patterns.log_softmax),
    Recipe(tensor, tensor_patterns.optimizer_fusions, float32_only=True),
    Recipe(tensor, tensor_patterns.rotary),
    Recipe(tensor, tensor_patterns.matmul_epilogue),
    Recipe(tensor, tensor_patterns.n_bits_epilogue, float32_only=True),
    Recipe(tensor, tensor_patterns.fused_matmul, float32_only=True),
    Recipe(tensor, tensor_patterns.gemm_batch_norm),
    Recipe(tensor, tensor_patterns.matmul_layouts),
    Recipe(tensor, tensor_patterns.token_gather),
    Recipe(tensor, tensor_patterns.attention),
    Recipe(tensor, tensor_patterns.attention),
    Recipe(tensor, tensor_patterns.projected_attention, float32_only=True),
    Recipe(image, image_patterns.conv_epilogue),
    Recipe(image, image_patterns.fused_conv, float32_only=True),
    Recipe(image, image_patterns.padded_conv),
    Recipe(image, image_patterns.separable_conv),
    Recipe(image, image_patterns.winograd_conv),
    Recipe(image, image_patterns.narrow_groups),
    Recipe(image, image_patterns.conv_prologue),
    Recipe(image, image_patterns.group_norm),
    Recipe(image, image_patterns.channel_shuffle),
    Recipe(image, image_patterns.between_convs),
    Recipe(tensor_or_image, quantized_patterns.qdq_epilogue, float32_only=True),
    Recipe(tensor_or_image, quantized_patterns.qdq_residual, float32_only=True),
    Recipe(image, quantized_patterns.wide_conv, float32_only=True),
    Recipe(tensor_or_image, quantized_patterns.qdq_movement, float32_only=True),
    Recipe(tensor_or_image, quantized_patterns.dynamic_quantization, float32_only=True),
    Recipe(tensor_or_image, quantized_patterns.qlinear_operators, float32_only=True),
]


def recipe_of(seed: int) -> Recipe:
    return RECIPES[seed % len(RECIPES)]


def generate(seed: int) -> Case:
    """The same seed gives the same case, as long as this package does not change."""
    recipe = recipe_of(seed)
    float_type = FLOAT_TYPES[0 if recipe.float32_only else seed // len(RECIPES) % len(FLOAT_TYPES)]
    steps = IMAGE_STEPS if recipe.start is image else TENSOR_STEPS
    for attempt in itertools.count():
        g = Builder(f"{seed}/{attempt}", float_type)
        with contextlib.suppress(Discarded):
            x = _try_steps(g, recipe.start(g), steps, g.pick(0, 0, 0, 1))
            return g.finish(_try_steps(g, recipe.pattern(g, x), steps, g.pick(0, 0, 1)))
    raise AssertionError("unreachable")

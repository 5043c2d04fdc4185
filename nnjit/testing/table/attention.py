"""Cases for attention."""

from typing import Any

import numpy as np

from nnjit.ops.attention import SEEDS, Attention, AttentionGradient
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import row


def _attending(make: Maker) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The settings and the operands. Unless the case is for finite differences, a key length may be out of range."""
    batch, key_heads, keys = make.size(3), make.size(2), make.choice(make.size(40), make.size(150))
    heads, queries = key_heads * make.choice(1, 1, 2), make.choice(make.size(3), make.size(70))
    width, value_width = make.size(40), make.size(40)
    shapes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
    operands = [make.floats(batch, *shape) for shape in shapes]
    settings = {name: make.choice(False, True) for name in ("causal", "has_mask", "has_key_length")}
    settings |= {"scale": width**-0.5, "dropout": make.choice(0.0, 0.0, 0.3)}
    if settings["has_mask"]:
        mask = make.floats(*(make.choice(n, 1) for n in (batch, heads, queries)), keys)
        mask[make.random.random(mask.shape) < make.choice(0, 0.3, 0.95)] = -np.inf
        operands.append(mask)
    if settings["has_key_length"]:
        beyond = 0 if make.few else make.choice(0, 0, keys)
        operands.append(make.random.integers(-beyond, keys + beyond + 1, make.choice(batch, 1)))
    if settings["dropout"]:
        operands.append(make.random.integers(SEEDS, size=(batch, heads, queries)))
    return settings, operands


@row(Attention)
def _(make: Maker) -> Case:
    settings, operands = _attending(make)
    return Case(Attention(**settings), operands)


@row(AttentionGradient)
def _(make: Maker) -> Case:
    settings, operands = _attending(make)
    cotangent = make.floats(*operands[0].shape[:3], operands[2].shape[3])
    return Case(AttentionGradient(**settings), [cotangent, *operands])

"""What is inside a page of recurrent state: a convolution's last inputs, a state for each head, or both."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

from . import _formats
from ._layer import Layer, Part

# How many axes each of a kind's tensors has.
_RANKS = {
    "Mamba": [2, 2],
    "Mamba2": [2, 3],
    "gated delta net": [2, 3],
    "short convolution": [2],
    "linear attention": [3],
}
# What vLLM's layers call the width of their convolution.
_WIDTHS = ("conv_kernel_size", "conv_size", "L_cache")


def parts(layer: Layer) -> list[Part]:
    own, shapes = type(layer.module), layer.spec.shapes
    # More tensors are replay rings, whose positions may be kept outside the cache. A subclass inherits those too.
    for ancestor in own.__mro__:
        if (like := _formats.STATES.get(_formats.path_of(ancestor))) and list(map(len, shapes)) != _RANKS[like]:
            raise layer.refusal(f"a {like} state of the shapes {shapes}")
    kind = _formats.STATES.get(_formats.path_of(own))
    if kind is None:
        inside = f"a {own.__name__} state of {shapes} in {layer.spec.dtypes}, conv order {get_conv_state_layout()}"
        return [Part(layer.cache[:, 0, 0], "block head dim", {**_share(layer, 1), "format": inside})]
    states, found = list(_states(layer)), []
    if kind != "short convolution":
        heads = states[-1].flatten(2)
        found.append(Part(heads, "block head dim", _share(layer, heads.shape[1]), " state"))
    if kind != "linear attention":
        found += _conv(layer, kind, states[0] if get_conv_state_layout() == "DS" else states[0].transpose(1, 2))
    return found


def _states(layer: Layer) -> Iterator[torch.Tensor]:
    pages, offset, alignment = layer.cache[:, 0, 0, 0], 0, getattr(layer.spec, "state_alignment", 1)
    for shape, dtype in zip(layer.spec.shapes, layer.spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        yield pages[:, offset : offset + size].view(dtype).unflatten(1, shape)
        offset += size + -size % alignment


def _conv(layer: Layer, kind: str, conv: torch.Tensor) -> list[Part]:
    """`conv` has the axes block, channel and row. Each projection's channels are sharded by themselves."""
    # Further rows are room for drafts. If the width is unknown they move too, and the sides must have as many.
    width = next((getattr(layer.module, name) for name in _WIDTHS if hasattr(layer.module, name)), None)
    if width:
        conv = conv[:, :, : width - 1]
    channels, state = conv.shape[1], layer.spec.shapes[-1]
    if kind in ("Mamba", "short convolution"):
        return [Part(conv, "block head dim", _share(layer, channels), " conv")]
    values = state[0] * state[1]
    keys, odd = divmod(channels - values, 2)
    if keys <= 0 or odd or keys % state[2]:
        raise layer.refusal(f"{channels} conv channels, which do not fit its state of the shape {state}")
    widths = {"x": values, "B": keys, "C": keys} if kind == "Mamba2" else {"q": keys, "k": keys, "v": values}
    # With one group, every rank has the same B and C. Only the layer's norm remembers that.
    replicated = kind == "Mamba2" and layer.module.norm.n_groups == 1
    return [
        Part(view, "block head dim", _share(layer, view.shape[1], replicated and name != "x"), f" conv {name}")
        for name, view in zip(widths, conv.split(list(widths.values()), dim=1), strict=True)
    ]


def _share(layer: Layer, held: int, replicated: bool = False) -> dict[str, Any]:
    return layer.share(held, 1 if replicated or layer.spec.tp_replicated else layer.tp_size)

"""How tensor parallelism divides an attention layer's KV heads. A spec has only this rank's count."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from vllm.v1.kv_cache_interface import MLAAttentionSpec

from ._layer import Layer

# Such as `swa_num_key_value_heads`, which vLLM's summary of a model leaves out.
_HEAD_COUNT_KEY = re.compile(r"(?!.*index).*(key_value_heads|kv_heads|attention_groups|query_groups)")


def shards(layer: Layer) -> int | None:
    """Into how many different parts the ranks cut the layer, or None if the model does not say."""
    spec, size = layer.spec, layer.tp_size
    if spec.max_tp_shards:
        return int(min(spec.max_tp_shards, size))
    if isinstance(spec, MLAAttentionSpec) and spec.num_kv_heads == 1:
        return 1
    stated, *others = _totals(layer)
    fitting = {total for total in (stated, *others) if max(1, total // size) == spec.num_kv_heads}
    counts = {min(total, size) for total in fitting}
    return counts.pop() if stated in fitting and len(counts) == 1 else None


def _totals(layer: Layer) -> list[int]:
    """The layer's count of KV heads as vLLM states it, and then the model's other counts that may be the true one."""
    summary = layer.model.model_arch_config
    by_layer = [own.get("total_num_kv_heads", summary.total_num_kv_heads) for own in summary.per_layer_overrides or ()]
    if len(set(by_layer)) <= 1:
        return [summary.total_num_kv_heads, *_counts_in(layer.model.hf_text_config.to_dict())]
    if layer.index is None or layer.index >= len(by_layer):
        return [summary.total_num_kv_heads, *by_layer]
    return [by_layer[layer.index]]


def _counts_in(value: Any, key: str = "") -> Iterator[int]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _counts_in(inner, str(name))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _counts_in(inner, key)
    elif isinstance(value, int) and value > 0 and _HEAD_COUNT_KEY.fullmatch(key):
        yield value

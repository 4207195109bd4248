"""What is inside a page of attention cache.

A view's shape does not say whether its rows are real, so only back ends that are listed here are cut by token. Any
other page moves whole, to an equal format.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from ._layer import Layer, Part

# These keep each token of each head in one cell: K and then V, or a latent, or a key.
_ROW_BACKENDS = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TOKENSPEED_MLA", "TRITON_MLA"),
    "KIMI_K3_KV_BALANCED_MLA",
    *("FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"),
    *("CUTLASS_MSA", "MINIMAX_M3_SPARSE", "MINIMAX_M3_SPARSE_INDEXER", "TRITON_MSA"),
}
# Cache dtypes whose cells also hold their own scales.
_SCALED_CELLS = {"fp8_ds_mla", "nvfp4_ds_mla", "fp8_per_token_head", "int8_per_token_head"}
# Where these pack a page, each head still has consecutive slots to itself.
_HEAD_SLOT_BACKENDS = {"CPU_ATTN", "CUTLASS_MSA", "MINIMAX_M3_SPARSE", "TRITON_MSA"}


def part(layer: Layer, cache_dtype: str, more_row_backends: Collection[str], *, whole: bool) -> Part:
    spec, backend = layer.spec, layer.module.get_attn_backend().get_name()
    shards, notes = _shards(layer)
    options = _numbers(layer, cache_dtype, notes)
    plain = spec.state_content_bytes is None and spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR")
    rows = (backend in _ROW_BACKENDS or backend in more_row_backends) and spec.num_head_slots is None and not whole
    if rows and (plain or cache_dtype in _SCALED_CELLS):
        notes += [] if plain else [f"{cache_dtype} cells"]
        view, axes, heads = layer.cache, "block token head token dim", spec.num_kv_heads
    else:
        view, axes, heads = _pages(layer, backend, cache_dtype, notes)
    return Part(view, axes, {**options, **layer.share(heads, shards), "format": ", ".join(notes) or None})


def _pages(layer: Layer, backend: str, cache_dtype: str, notes: list[str]) -> tuple[torch.Tensor, str, int]:
    """Returns the view, its axes, and how many parts of it can move apart."""
    cache, heads = layer.cache, layer.spec.num_kv_heads
    _, _, slots, rows, _ = cache.shape
    notes.append(f"{backend} pages of {rows} rows in {cache_dtype} on {current_platform.device_name}")
    if slots > 1 and rows > 1 and cache.stride(2) < cache.stride(3):
        notes.append("rows outermost")
    elif backend in _HEAD_SLOT_BACKENDS and slots % heads == 0:
        return cache.unflatten(2, (heads, -1)), "block dim head dim dim dim", heads
    notes.append(f"{heads} heads together")
    return cache.unsqueeze(1), "block head dim dim dim dim", 1


def _shards(layer: Layer) -> tuple[int, list[str]]:
    """Into how many different parts tensor parallelism cuts the layer. Where that is unclear, sizes must agree."""
    spec, size = layer.spec, layer.tp_size
    if spec.max_tp_shards:
        return min(spec.max_tp_shards, size), []
    if isinstance(spec, MLAAttentionSpec) and spec.num_kv_heads == 1:
        return 1, []
    # A spec has only this rank's head count, and a model's layers may differ in theirs.
    model = layer.model.model_arch_config
    totals = {own.get("total_num_kv_heads", model.total_num_kv_heads) for own in model.per_layer_overrides or [{}]}
    counts = {min(total, size) for total in totals if max(1, total // size) == spec.num_kv_heads}
    return (counts.pop(), []) if len(counts) == 1 else (size, [f"one of {size} shards"])


def _numbers(layer: Layer, cache_dtype: str, notes: list[str]) -> dict[str, Any]:
    """What an fp8 cache's bytes stand for. Its view is of plain bytes, and its scales lie outside it."""
    if layer.spec.kv_quant_mode.name != "FP8_PER_TENSOR" or layer.cache.element_size() != 1:
        return {}
    fnuz = current_platform.fp8_dtype() == torch.float8_e4m3fnuz
    dtype = "fp8_e5m2" if cache_dtype == "fp8_e5m2" else "fp8_e4m3"
    scale = getattr(layer.module, "_k_scale", None)
    # Scales for each head differ between ranks. They come with the weights, which are compared anyway.
    if scale is not None and scale.numel() == 1:
        notes.append(f"K scale {layer.module._k_scale_float}, V scale {layer.module._v_scale_float}")
    return {"dtype": dtype + "fnuz" * fnuz}

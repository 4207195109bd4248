"""The cache formats that may be cut. A test in tests/connector/gpus derives each entry from vLLM's own code.

Classes are listed by their exact path. A subclass inherits its parent's name and may still pack its pages in another
way, as MiniMax-M3's NVFP4 index does.
"""

from __future__ import annotations

from typing import Any

import torch

_GQA, _MLA, _MINIMAX = "vllm.v1.attention.backends", "vllm.v1.attention.backends.mla", "vllm.models.minimax_m3"
_PLAIN = ("float", "fp8")
_PER_TOKEN_HEAD = ("fp8_per_token_head", "int8_per_token_head")

# The encodings in which a back end keeps each token of each head in one cell: K and then V.
KV_ROWS = {
    f"{_GQA}.flash_attn.FlashAttentionBackend": _PLAIN,
    f"{_GQA}.flash_attn_diffkv.FlashAttentionDiffKVBackend": _PLAIN,
    f"{_GQA}.flashinfer.FlashInferBackend": _PLAIN,
    f"{_GQA}.flex_attention.FlexAttentionBackend": ("float",),
    f"{_GQA}.triton_attn.TritonAttentionBackend": _PLAIN + _PER_TOKEN_HEAD,
    f"{_GQA}.triton_attn_diffkv.TritonAttentionDiffKVBackend": _PLAIN,
    f"{_GQA}.triton_flash_attn.TritonFlashAttentionBackend": _PLAIN,
    f"{_GQA}.triton_flashinfer.TritonFlashInferBackend": _PLAIN,
    f"{_MINIMAX}.common.sparse_attention.MiniMaxM3SparseBackend": _PLAIN,
    f"{_MINIMAX}.nvidia.sparse_attention_flashinfer.MiniMaxM3SparseFlashInferBackend": _PLAIN,
    f"{_MINIMAX}.nvidia.sparse_attention_msa.MiniMaxM3SparseMSABackend": _PLAIN,
    f"{_MINIMAX}.nvidia.sparse_attention_msa.MiniMaxM3SparseCutlassBackend": _PLAIN,
    f"{_MINIMAX}.nvidia.sparse_attention_msa.MiniMaxM3SparseTritonBackend": _PLAIN,
}
# The same, where the cell is an MLA latent or an index key.
LATENT_ROWS = {
    f"{_MLA}.cutlass_mla.CutlassMLABackend": _PLAIN,
    f"{_MLA}.flashattn_mla.FlashAttnMLABackend": ("float",),
    f"{_MLA}.flashattn_mla_sparse.FlashAttnMLASparseBackend": ("float",),
    f"{_MLA}.flashattn_mla_sparse.FlashAttnMLASparseFA4Backend": ("float",),
    f"{_MLA}.flashinfer_mla.FlashInferMLABackend": _PLAIN,
    f"{_MLA}.flashinfer_mla_sparse.FlashInferMLASparseTRTLLMBackend": (*_PLAIN, "nvfp4_ds_mla"),
    f"{_MLA}.flashmla.FlashMLABackend": _PLAIN,
    f"{_MLA}.flashmla_sparse.FlashMLASparseBackend": (*_PLAIN, "fp8_ds_mla", "nvfp4_ds_mla"),
    f"{_MLA}.tokenspeed_mla.TokenspeedMLABackend": _PLAIN,
    f"{_MLA}.triton_mla.TritonMLABackend": _PLAIN,
    "vllm.models.kimi_k3.nvidia.kv_balanced_mla.backend.KimiK3KvBalancedMLABackend": _PLAIN,
    f"{_MINIMAX}.common.indexer.MiniMaxM3IndexerBackend": _PLAIN,
    f"{_MINIMAX}.nvidia.indexer_flashinfer.MiniMaxM3IndexerFlashInferBackend": _PLAIN,
    f"{_MINIMAX}.nvidia.indexer_msa.MiniMaxM3IndexerMSABackend": _PLAIN,
}
_SPECS = "vllm.v1.kv_cache_interface"
# Which of those applies to each class of spec.
ROWS_BY_SPEC = {
    f"{_SPECS}.AttentionSpec": KV_ROWS,
    f"{_SPECS}.MLAAttentionSpec": LATENT_ROWS,
    "vllm.models.kimi_k3.common.dsa_cache.SelfAddressedMLASpec": LATENT_ROWS,
    # Before vLLM 0.35, the class also said which tokens a cache keeps.
    f"{_SPECS}.ChunkedLocalAttentionSpec": KV_ROWS,
    f"{_SPECS}.FullAttentionSpec": KV_ROWS,
    f"{_SPECS}.SlidingWindowSpec": KV_ROWS,
}

# These pack their pages, but each head has consecutive slots to itself.
HEAD_SLOTS = {
    f"{_GQA}.cpu_attn.CPUAttentionBackend",
    f"{_MINIMAX}.nvidia.sparse_attention_msa.MiniMaxM3SparseMSANvfp4Backend",
}

_LAYERS = "vllm.model_executor.layers.mamba"
# The kind of each layer's recurrent state. A spec's `mamba_type` names only a kernel, which other layers borrow.
STATES = {
    f"{_LAYERS}.mamba_mixer.MambaMixer": "Mamba",
    f"{_LAYERS}.mamba_mixer2.MambaMixer2": "Mamba2",
    f"{_LAYERS}.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention": "gated delta net",
    f"{_LAYERS}.gdn.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention": "gated delta net",
    f"{_LAYERS}.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention": "gated delta net",
    "vllm.models.glm5next.common.kda.Glm5NextLinearAttention": "gated delta net",
    "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention": "gated delta net",
    f"{_LAYERS}.short_conv.ShortConv": "short convolution",
    f"{_LAYERS}.linear.bailing_linear_attn.BailingMoELinearAttention": "linear attention",
    f"{_LAYERS}.linear.minimax_linear_attn.MiniMaxText01LinearAttention": "linear attention",
}

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_DS_MLA_BYTES = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}


def path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def encoding(spec: Any, cache_dtype: str) -> str | None:
    """What a cell holds, if the spec has the dtype, quantisation mode and shape of an encoding that is known."""
    if spec.num_head_slots is not None:
        return None
    mode, packed_bytes = spec.kv_quant_mode.name, spec.state_content_bytes
    if packed_bytes is None:
        if mode == "NONE" and spec.dtype in _FLOATS:
            return "float"
        # Bytes with no quantisation mode are a model's own packing.
        is_fp8 = mode == "FP8_PER_TENSOR" or (mode == "NONE" and spec.dtype.is_floating_point)
        return "fp8" if is_fp8 and spec.dtype.itemsize == 1 else None
    if cache_dtype in _PER_TOKEN_HEAD and mode == cache_dtype.upper():
        # K and V each have a float32 scale.
        return cache_dtype if packed_bytes == spec.head_size + spec.head_size_v + 8 else None
    return cache_dtype if packed_bytes == _DS_MLA_BYTES.get(cache_dtype) else None


def has_rows(backend: type, spec: Any, cells: str) -> bool:
    rows = ROWS_BY_SPEC.get(path_of(type(spec)), {})
    return spec.tokens_per_state == 1 and cells in rows.get(path_of(backend), ())

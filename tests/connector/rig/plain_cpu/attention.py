"""Paged attention through the cache's strides, so it works in every layout, with the cells of the GPU back ends."""

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, *args, **kwargs):
        self.num_heads, self.head_size, self.scale, self.window = num_heads, head_size, scale, sliding_window

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        rows = kv_cache.shape[2]  # [block, head, token, K then V]
        kv_cache[slot_mapping // rows, :, slot_mapping % rows] = torch.cat([key, value], -1)[: len(slot_mapping)]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs):
        if attn_metadata is None:
            return output
        rows, starts = kv_cache.shape[2], attn_metadata.query_start_loc.tolist()
        for i, length in enumerate(attn_metadata.seq_lens.tolist()):
            new = slice(starts[i], starts[i + 1])
            first = length - (new.stop - new.start)
            seen = torch.arange(max(0, first + 1 - (self.window or length)), length)
            cells = kv_cache[attn_metadata.block_table_tensor[i, seen // rows], :, seen % rows]
            keys, values = cells.transpose(0, 1).split(self.head_size, -1)
            age = torch.arange(first, length)[:, None] - seen
            mask = (age >= 0) & (age < (self.window or length))
            output[new] = torch.nn.functional.scaled_dot_product_attention(
                query[new].transpose(0, 1), keys, values, mask, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.float32, torch.bfloat16)

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls):
        return tuple(KVCacheLayout)

    @classmethod
    def supports_sliding_window(cls):
        return True

"""A platform that plans caches as a GPU does, with the GPU's attention back ends, and keeps them in host memory."""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class NoKernels(mock.MagicMock):
    def __init__(self, *args, **kwargs):
        super().__init__(dcp_world_size=1, get_fp8_ds_mla_row_bytes=lambda *_: 656)

    @staticmethod
    def get_name():
        return "none"

    def _get_child_mock(self, **kwargs):
        return mock.MagicMock(**kwargs)


class Weightless(CpuPlatform):
    check_and_update_config = classmethod(Platform.check_and_update_config.__func__)
    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_sparse:
            backend = AttentionBackendEnum.FLASHMLA_SPARSE
        elif attn_selector_config.use_mla:
            backend = selected_backend or AttentionBackendEnum.TRITON_MLA
        else:
            backend = selected_backend or AttentionBackendEnum.TRITON_ATTN
        backend.get_class().get_impl_cls = staticmethod(lambda: NoKernels)
        return backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        return NoKernels

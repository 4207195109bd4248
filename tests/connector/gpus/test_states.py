"""Derives every recurrent state that the connector cuts from its layer's own shapes, views and spec."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import __version_tuple__ as vllm_version
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.kv_cache_interface import MambaSpec

from kvferry.vllm import _formats, _state
from kvferry.vllm._layer import Layer

from .test_formats import load

# These layers have one projection each, and left vLLM before its specs said how a state is sharded.
DROPPED = {"MambaMixer", "MiniMaxText01LinearAttention"}
CACHE = SimpleNamespace(
    mamba_block_size=16,
    mamba_page_size_padded=None,
    mamba_ssm_cache_dtype="auto",
    use_replayssm=False,
    use_kda_recoverssm=False,
)
SIZES = {
    **{"num_heads": 8, "head_dim": 16, "intermediate_size": 128, "conv_dim": 128, "ssm_state_size": 32},
    **{"num_k_heads": 4, "num_v_heads": 8, "head_k_dim": 32, "head_v_dim": 16, "n_groups": 4, "model_n_groups": 4},
    **{"conv_kernel_size": 4, "conv_size": 4, "L_cache": 4, "num_spec": 0, "use_replayssm": False},
    **{"norm": SimpleNamespace(n_groups=4), "cache_config": CACHE},
}


@pytest.fixture(params=["SD", "DS"], autouse=True)
def conv_order(request):
    with mock.patch.dict(os.environ, VLLM_SSM_CONV_STATE_LAYOUT=request.param):
        get_conv_state_layout.cache_clear()
        yield
    get_conv_state_layout.cache_clear()


def layer_of(cls, tp):
    """Each two bytes of its page hold their own place."""
    module = object.__new__(cls)
    vars(module).update(SIZES, tp_size=tp, _parameters={}, _buffers={}, _modules={})
    home = sys.modules[cls.get_state_shape.__module__]
    with mock.patch.object(home, "get_tensor_model_parallel_world_size", return_value=tp, create=True):
        shapes = tuple(module.get_state_shape())
    dtypes = (torch.int16,) * len(shapes)
    vars(module).update(get_state_shape=lambda: shapes, get_state_dtype=lambda: dtypes)
    if hasattr(MambaSpec, "slice_for_tp_transfer"):
        spec = module.get_kv_cache_spec(SimpleNamespace(cache_config=CACHE))
    else:
        spec = MambaSpec(block_size=16, shapes=shapes, dtypes=dtypes)
    places = torch.arange(sum(torch.Size(shape).numel() for shape in shapes), dtype=torch.int16)
    return Layer("layer", module, spec, None, 0, places.view(torch.int8).view(1, 1, 1, 1, -1), 0, tp)


def places_by_head(views):
    return sorted(view[0].contiguous().view(torch.int16).flatten(1).tolist() for view in views)


@pytest.mark.parametrize("path", _formats.STATES, ids=lambda path: path.split(".")[-1])
def test_a_state_is_cut_where_vllm_shards_it(path):
    dropped = path.split(".")[-1] in DROPPED
    if dropped and vllm_version >= (0, 35):
        pytest.skip("this vLLM has dropped the layer")
    narrow, wide = (layer_of(load(path), tp) for tp in (2, 4))
    parts = _state.parts(wide)
    # Only the axis that the connector takes for heads follows the number of ranks.
    assert [(part.options["total_heads"], part.view.shape[2]) for part in parts] == [
        (part.options["total_heads"], part.view.shape[2]) for part in _state.parts(narrow)
    ]
    pages = wide.cache[:, 0]
    if dropped:
        wide.module.bind_kv_cache(pages)
        theirs = list(wide.module.kv_cache)
        if len(theirs) == 2 and get_conv_state_layout() == "SD":
            theirs[0] = theirs[0].transpose(1, 2)
    elif hasattr(wide.spec, "slice_for_tp_transfer"):
        theirs = wide.spec.slice_for_tp_transfer(pages).values()
    else:
        pytest.skip("this vLLM does not say where a state's projections are")
    assert places_by_head(part.view for part in parts) == places_by_head(theirs)


def test_a_subclasss_state_moves_whole():
    parent = load("vllm.model_executor.layers.mamba.mamba_mixer2.MambaMixer2")
    layer = layer_of(type("Repacked", (parent,), {}), 2)
    (part,) = _state.parts(layer)
    assert (part.view.numel(), part.options["format"].split()[1]) == (layer.cache.numel(), "Repacked")

"""Real models' caches move between engines of different shapes. The decode checks every byte that it would read."""

import pytest
from vllm import ModelRegistry

from weightless import models
from weightless.engine import draft, drain, hand_over, needs_hook, prompt, serves

LAYOUTS = ["LBNHC", "LBHNC", "LHBNC", "BLNHC", "BLHNC", "BHLNC"]


@pytest.mark.parametrize(("ours", "theirs"), list(zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True)))
@pytest.mark.slow
def test_every_layout_feeds_another(pair, ours, theirs):
    serves(*pair(models.LLAMA, {"layout": ours, "block_size": 16}, {"layout": theirs, "tp": 2, "block_size": 48}))


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        pytest.param(models.LLAMA_12_HEADS, {"tp": 3}, {"tp": 4}, id="tp3-tp4"),
        pytest.param(models.LLAMA, {"pp": 2, "tp": 2}, {"pp": 3}, id="pp2-pp3"),
        pytest.param(models.LLAMA, {"async_scheduling": True}, {"async_scheduling": True}, id="async"),
        pytest.param(models.LLAMA, {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8", "tp": 2}, id="fp8"),
        pytest.param(
            models.LLAMA,
            {"kv_cache_dtype": "int8_per_token_head", "block_size": 16},
            {"kv_cache_dtype": "int8_per_token_head", "tp": 2},
            id="scaled-cells",
        ),
        pytest.param(models.LLAMA | {"num_key_value_heads": 2}, {"tp": 4, "dcp": 2}, {"tp": 1}, id="gqa-dcp"),
    ],
)
@pytest.mark.slow
def test_grouped_query_attention(pair, model, prefill, decode):
    serves(*pair(model, prefill, decode))


@pytest.mark.parametrize(("prefill", "decode"), [(8, 4), (4, 8), (8, 8), (4, 4)])
@pytest.mark.slow
def test_minimax_m3_with_an_fp8_cache_beside_a_bf16_index(pair, prefill, decode):
    serves(*pair(models.MINIMAX_M3, {"tp": prefill}, {"tp": decode}, kv_cache_dtype="fp8", block_size=128, blocks=24))


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        pytest.param({"tp": 1}, {"tp": 4}, id="tp1-tp4"),
        pytest.param({"tp": 4, "dcp": 4}, {"tp": 2, "dcp": 2}, id="dcp4-dcp2"),
        pytest.param({"tp": 2, "dcp": 2, "cp_kv_cache_interleave_size": 16}, {"tp": 4, "dcp": 4}, id="interleaves"),
        pytest.param({"attention_backend": "FLASHMLA", "block_size": 192}, {"block_size": 16}, id="kernel-blocks"),
    ],
)
def test_kimi_k25_latents(pair, prefill, decode):
    serves(*pair(models.KIMI_K25, prefill, decode))


@pytest.mark.parametrize("dtype", ["auto", "fp8_ds_mla"])
@pytest.mark.slow
def test_deepseek_v32_index_pages_move_whole(pair, dtype):
    serves(*pair(models.DEEPSEEK_V32, {"tp": 2}, {"tp": 1}, kv_cache_dtype=dtype, block_size=64))


@pytest.mark.parametrize("model", [models.WINDOWS, models.LLAMA4], ids=["sliding", "chunked-local"])
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        pytest.param({"block_size": 16}, {"block_size": 64, "tp": 2}, id="16-64"),
        pytest.param({"block_size": 64}, {"block_size": 16}, id="64-16"),
        pytest.param({"disable_hybrid_kv_cache_manager": True}, {"block_size": 32}, id="prefill-keeps-all"),
    ],
)
@pytest.mark.slow
def test_windows(pair, model, prefill, decode):
    # Around the lengths at which a window or a chunk starts a block.
    serves(*pair(model, prefill, decode, blocks=256), lengths=(2, 128, 191, 192, 193, 194, 300, 270, 700))


def test_a_block_that_a_window_starts_inside_is_no_later_requests_hit(pair):
    prefill, decode = pair(models.WINDOWS, {"block_size": 16}, {"block_size": 64}, blocks=256)
    assert hand_over(prefill, decode, prompt(300, seed=1)) == 299
    request = decode.add(prompt(270, seed=1))
    drain(decode)
    assert decode.began_at[request] == [0]


@needs_hook("get_loaded_kv_cache_group_ids")
def test_the_rows_before_a_window_are_zeroed_where_vllm_needs_that(pair):
    mixed = {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["sliding_window"], "blocks": 256}
    prefill, decode = pair(models.WINDOWS, {"block_size": 16}, {"block_size": 64}, **mixed)
    assert decode.scheduler.needs_kv_cache_zeroing
    serves(prefill, decode, lengths=(300,))


@pytest.mark.parametrize("caching", [True, False], ids=["cached", "uncached"])
@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        pytest.param(models.NEMOTRON, {"tp": 4}, {"tp": 2, "conv_order": "DS"}, id="mamba2"),
        pytest.param(models.NEMOTRON | {"n_groups": 1}, {"tp": 2}, {"tp": 4}, id="mamba2-one-group"),
        pytest.param(models.QWEN3_5, {"tp": 2, "conv_order": "DS"}, {"tp": 4}, id="gdn"),
        pytest.param(models.MAMBA, {"tp": 1, "block_size": 64}, {"tp": 2, "block_size": 64}, id="mamba1"),
        pytest.param(models.LFM2, {"tp": 2}, {"tp": 1}, id="short-conv"),
    ],
)
@pytest.mark.slow
def test_recurrent_state(pair, model, prefill, decode, caching):
    if model["architectures"][0] not in ModelRegistry.get_supported_archs():
        pytest.skip("this vLLM has dropped the model")
    sizes = {
        "max_model_len": 4096,
        "max_num_batched_tokens": 1200,
        "blocks": 24 if model["hidden_size"] > 2000 else 320,
    }
    serves(*pair(model, prefill, decode, enable_prefix_caching=caching, **sizes), lengths=(2, 2200, 3000))


KIMI_K3 = {"kv_cache_dtype": "fp8", "max_model_len": 32768, "max_num_batched_tokens": 12288, "blocks": 32}


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        pytest.param({"tp": 8, "dcp": 8, "conv_order": "DS"}, {"tp": 8, "dcp": 8, "conv_order": "DS"}, id="tp8-dcp8"),
        pytest.param({"tp": 8, "pp": 2}, {"tp": 16, "dcp": 4}, id="tp8-pp2-tp16"),
        pytest.param({"tp": 4, "dcp": 2}, {"tp": 6, "dcp": 3, "conv_order": "DS"}, id="tp4-tp6"),
    ],
)
@pytest.mark.slow
def test_kimi_k3(pair, prefill, decode):
    serves(*pair(models.KIMI_K3, prefill, decode, enable_prefix_caching=True, **KIMI_K3), lengths=(3, 12400, 13000))


@pytest.mark.parametrize(("ours", "theirs"), [(4, 4), (4, 7), (7, 0), (0, 4)])
@pytest.mark.slow
def test_kimi_k3_sides_may_draft_differently(pair, ours, theirs):
    prefill, decode = (draft("dspark", models.DSPARK, tokens) if tokens else {} for tokens in (ours, theirs))
    if not ours:
        decode["unchecked"] = ["model.layers.4.self_attn"]
    engines = pair(models.KIMI_K3, prefill | {"tp": 4, "dcp": 4}, decode | {"tp": 8, "dcp": 8}, **KIMI_K3)
    serves(*engines, lengths=(3, 3000))


def test_a_gqa_draft_under_an_mla_target_is_resharded(pair):
    serves(
        *pair(
            models.KIMI_K25,
            {"tp": 8} | draft("eagle3", models.EAGLE3, 3),
            {"tp": 2} | draft("eagle3", models.EAGLE3, 3),
        )
    )

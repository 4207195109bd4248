"""Real models' `config.json`, with their true heads and sizes, and fewer layers."""

from transformers import AutoConfig
from vllm.transformers_utils.configs import minimax_m3

_COMMON = {
    "vocab_size": 1536,
    "dtype": "bfloat16",
    "max_position_embeddings": 65536,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _model(architecture, model_type, layers, hidden, heads, kv_heads, **rest):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return (
        _COMMON
        | sizes
        | {"architectures": [architecture], "model_type": model_type, "num_hidden_layers": layers}
        | rest
    )


_MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DENSE = {"first_k_dense_replace": 99, "intermediate_size": 1536}

LLAMA = _model("LlamaForCausalLM", "llama", 3, 4096, 32, 8, intermediate_size=1024)
# Twelve heads also divide by 3 and 6.
LLAMA_12_HEADS = _model("LlamaForCausalLM", "llama", 2, 768, 12, 12, intermediate_size=768)
# gpt-oss's attention, in a dense model.
WINDOWS = _model(
    "Gemma2ForCausalLM",
    "gemma2",
    4,
    2880,
    64,
    8,
    head_dim=64,
    sliding_window=128,
    intermediate_size=1024,
    layer_types=["sliding_attention", "full_attention"] * 2,
)
GPT_OSS = WINDOWS | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
# Gemma 4 26B has 8 KV heads in its sliding layers, and 2 in its full ones.
GEMMA4 = _model(
    "Gemma4ForCausalLM",
    "gemma4_text",
    2,
    1024,
    16,
    8,
    num_global_key_value_heads=2,
    attention_k_eq_v=True,
    head_dim=256,
    global_head_dim=512,
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"],
    intermediate_size=1024,
    hidden_size_per_layer_input=0,
)
# Its sliding layers have a count of KV heads of their own. Its own configuration class is remote code.
MIMO_V2 = _model(
    "MiMoV2FlashForCausalLM",
    "qwen2",
    2,
    4096,
    64,
    4,
    head_dim=192,
    v_head_dim=128,
    hybrid_layer_pattern=[0, 1],
    moe_layer_freq=[0, 0],
    sliding_window_size=128,
    swa_head_dim=192,
    swa_v_head_dim=128,
    swa_num_attention_heads=64,
    swa_num_key_value_heads=8,
    attention_bias=False,
    layernorm_epsilon=1e-5,
    intermediate_size=1024,
)
LLAMA4 = _model(
    "Llama4ForCausalLM",
    "llama4_text",
    4,
    5120,
    40,
    8,
    head_dim=128,
    attention_chunk_size=192,
    moe_layers=[],
    interleave_moe_layer_step=99,
)
DEEPSEEK_V3 = _model(
    "DeepseekV3ForCausalLM", "deepseek_v3", 3, 7168, 128, 128, num_nextn_predict_layers=1, **_MLA, **_DENSE
)
DEEPSEEK_V32 = DEEPSEEK_V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
}
KIMI_K25 = DEEPSEEK_V3 | {"num_attention_heads": 64, "num_key_value_heads": 64}
KIMI_K3 = _model(
    "KimiLinearForCausalLM",
    "kimi_linear",
    4,
    7168,
    96,
    96,
    mla_use_nope=True,
    **_MLA,
    **_DENSE,
    linear_attn_config={
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
    },
)
MINIMAX_M3 = _model(
    "MiniMaxM3SparseForCausalLM",
    "minimax_m3_vl_text",
    3,
    6144,
    64,
    4,
    head_dim=128,
    layer_types=["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
    mlp_layer_types=["dense"] * 3,
)
# Before vLLM 0.35, its configuration was a class of vLLM's, with other names.
if own_class := getattr(minimax_m3, "MiniMaxM3TextConfig", None):
    AutoConfig.register(own_class.model_type, own_class)
    _sparse = own_class().sparse_attention_config | {"sparse_attention_freq": [0, 1, 1]}
    MINIMAX_M3 = {name: value for name, value in MINIMAX_M3.items() if not name.endswith("layer_types")}
    MINIMAX_M3 |= {"model_type": own_class.model_type, "moe_layer_freq": [0] * 3, "sparse_attention_config": _sparse}
NEMOTRON = _model(
    "NemotronHForCausalLM",
    "nemotron_h",
    4,
    2688,
    32,
    2,
    head_dim=128,
    hybrid_override_pattern="M*M*",
    mamba_num_heads=64,
    mamba_head_dim=64,
    ssm_state_size=128,
    n_groups=8,
    conv_kernel=4,
)
QWEN3_5 = _model(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    2,
    2048,
    16,
    2,
    head_dim=256,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_conv_kernel_dim=4,
)
MAMBA = _model("MambaForCausalLM", "mamba", 2, 768, 12, 12, state_size=16, conv_kernel=4)
LFM2 = _model(
    "Lfm2ForCausalLM",
    "lfm2",
    2,
    1024,
    16,
    8,
    layer_types=["conv", "full_attention"],
    conv_L_cache=3,
    conv_dim=1024,
    block_dim=1024,
)

# Drafts.
EAGLE3 = _model(
    "LlamaForCausalLM", "llama", 1, 7168, 64, 4, head_dim=128, intermediate_size=1024, draft_vocab_size=1536
)
DSPARK = _model(
    "K3DSparkModel",
    "k3_dspark",
    1,
    7168,
    96,
    96,
    **_MLA,
    intermediate_size=1536,
    draft_vocab_size=1536,
    target_layer_ids=[1, 3],
    target_hidden_size=7168,
    num_target_layers=2,
    mask_token_id=3,
    markov_rank=16,
)

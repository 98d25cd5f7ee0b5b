"""Builds a small model of any family of Transformers' from its default config."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

TASKS = "CausalLM", "MultimodalLM", "Seq2SeqLM", "TokenClassification"
KINDS = [getattr(transformers, f"AutoModelFor{task}") for task in TASKS]


def mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


# Each pattern covers the families' names for one size.
SIZES = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": 96,
    r"(out_|text_|moe_|output_)?hidden_size|d_model|embed_dim|output_dim|(vision_|projector_)(input|output)_dim": 32,
    r".*intermediate_size.*|.*ffn_hidden_size|.*ffn_dim|mlp_dim|d_ff": 16,
    r"num_hidden_layers|num_layers": 4,
    r"depth|encoder_layers": 1,
    r"(swa_|linear_|index_|indexer_)?(num|n)_(attention_|key_value_|key_|value_|kv_)?heads|encoder_attention_heads": 2,
    r"(swa_|global_|linear_|linear_key_|linear_value_|index_|indexer_)?(v_)?head_dim|.*lora_rank": 16,
    r"qk_(rope|nope)_head_dim|hidden_size_per_layer_input": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_nextn_predict_layers|num_kv_shared_layers|pad_token_id|bos_token_id": 0,
    r"eos_token_id": 1,
    r"max_position_embeddings": 128,
}
SPARSE = {"mlp_layer_types": ["dense", *["sparse"] * 3]}
SPECIAL = {
    "dbrx": {"n_layers": 1, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 16}},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [16, 32], "output_channels": 16},
    "deepseek_ocr2_text": SPARSE,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dots3_note_text": {"per_layer_config": {}, "layer_types": ["indexed_attention"] * 4},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 0, 2, 4], "adapter_in_dim": 32, "adapter_out_dim": 32},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 8], **mrope(3, 3, 2)},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": mrope(2, 1, 1),
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_state": 8, "layer_types": ["mamba", "attention"] * 2},
    "hy_v4_vl_text": mrope(2, 1, 1),
    "inkling_vision": {"patch_size": 4, "num_hidden_layers": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2, "num_layers": 2},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "muse_spark": {"projector_hidden_size": 32},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8},
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_layers": 1, "decoder_attention_heads": 2},
    "qwen4_exp_text": {"indexer_budget": 8, "indexer_compress_ratio": 2, "indexer_kv_heads": 1},
    "step3p5": {"sliding_window": 8},
    "switch_transformers": {"num_decoder_layers": 4},
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [16, 32], "output_channels": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def kind_of(name):
    return next((kind for kind in KINDS if transformers.CONFIG_MAPPING[name] in kind._model_mapping), None)


def small(kind):
    """Returns a config's arguments."""
    options, default = {}, kind()
    for field in dataclasses.fields(kind):
        value = vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            options[field.name] = {"model_type": value.model_type, **small(type(value))}
        for pattern, size in SIZES.items():
            if re.fullmatch(pattern, field.name):
                options[field.name] = size
    return options | SPECIAL.get(kind.model_type, {})


def build(name):
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[name](**small(transformers.CONFIG_MAPPING[name]))
    with torch.device("meta"):
        assert (count := kind_of(name).from_config(config).num_parameters()) < 5e6, f"{name} has {count} parameters"
    model = kind_of(name).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        # Some start as zeros, which would hide the experts.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def with_experts():
    """Returns the families whose source has experts, and those that are built from another's with experts."""
    root, found = Path(transformers.__file__).parent / "models", {"kimi_k25", "param2moe", "sarvam_mla", "sarvam_moe"}
    for name in CONFIG_MAPPING_NAMES:
        sources = root.joinpath(model_type_to_module_name(name)).glob("modeling_*.py")
        if any(re.search(r"^class \w+(Experts|CDMoE)\(", path.read_text(), re.M) for path in sources) and kind_of(name):
            found.add(name)
    # This one has no forward pass of its own. Its language model is qwen3_omni_moe_thinker.
    return sorted(found - {"qwen3_omni_moe"})


def inputs(name, tokens):
    if name == "ernie4_5_vl_moe":
        # Half of the tokens go to its experts for images.
        types = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens) % 2
        return {"input_ids": tokens, "moe_mm_token_type_ids": types, "use_cache": False}
    return {"input_ids": tokens, "use_cache": False}

"""A tiny random instance of any causal language model in transformers."""

import dataclasses

import torch
from tiny import VOCAB_SIZE, save_tokenizer
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

ARCHITECTURES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MULTIMODAL_ARCHITECTURES = tuple(MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)
LAYER_COUNT, HIDDEN_SIZE, CONTEXT_LENGTH = 4, 64, 64
_LAYER_COUNT_SETTINGS = """num_hidden_layers n_layer n_layers num_layers decoder_layers
    encoder_layers num_blocks"""
# Each size is assigned to those of the listed settings that a config has.
_SIZES = [
    (LAYER_COUNT, _LAYER_COUNT_SETTINGS + " num_decoder_layers num_encoder_layers depth"),
    (HIDDEN_SIZE, """hidden_size d_model n_embd emb_dim embedding_dim input_size mamba_d_ssm
        lru_width attention_hidden_size dim_model_base hidden_size_global backbone_hidden_size
        adapter_in_dim adapter_out_dim adapter_input_size output_channels mlp_dim
        out_hidden_size text_hidden_size audio_hidden_size"""),
    (128, """intermediate_size d_ff d_inner decoder_ffn_dim encoder_ffn_dim dff dim_ff ffn_dim
        ffn_hidden_size dense_intermediate_size feed_forward_size first_dense_intermediate_size
        intermediate_size_mlp mlp_only_intermediate_size"""),
    (32, """moe_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size
        shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
        kv_lora_rank q_lora_rank o_lora_rank embedding_size input_embedding_size ple_embed_dim
        output_embedding_size word_embed_proj_dim hidden_size_per_layer_input hc_lowrank
        router_hidden_size adapter_rank laurel_rank loop_gate_rank block_multiple_of
        pronunciation_embed_dim shape_embed_dim pronunciation_vocab_size shape_vocab_size
        ffn_round_up_to_multiple_of index_head_dim indexer_head_dim"""),
    (16, """head_dim d_head dim_head d_kv attention_head_size kv_channels swa_head_dim v_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim query_pre_attn_scalar qk_head_dim
        mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size mamba_head_dim
        global_head_dim"""),
    (8, """qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_dt_rank time_step_rank mamba_num_heads
        sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        local_attention mamba_n_heads index_topk"""),
    (4, """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads
        index_num_heads indexer_n_heads num_experts num_local_experts n_routed_experts
        moe_num_experts split_ngram_parts"""),
    (2, """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads kv_n_heads
        num_query_groups num_experts_per_tok moe_topk moe_top_k moe_k zero_expert_num o_groups
        max_window_layers"""),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    (CONTEXT_LENGTH, """max_position_embeddings n_positions n_ctx max_seq_len context_length
        max_target_positions original_max_position_embeddings"""),
    (VOCAB_SIZE, """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size
        ngram_vocab_size_base encoder_hash_byte_group_vocab"""),
]  # fmt: skip
_SIZE_BY_SETTING = {name: size for size, names in _SIZES for name in names.split()}
# Some default configs leave these unset, and the model then fails.
_REQUIRED_SETTINGS = ("head_dim", "num_key_value_heads")
_MULTIMODAL_ONLY = ("emu3", "mllama")  # Their text models cannot be reloaded separately.
# Further settings that a model type needs to be valid at this size, or to have every block type.
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = _ROPE | {"mrope_section": [4, 2, 2]}
_SLIDING = ["sliding_attention", "full_attention"] * 2
_HYBRID = ["linear_attention", "full_attention"] * 2
_MROPE_TYPES = """cosmos3_edge_text paddleocr_vl_text qwen2_5_omni_text qwen2_5_vl_text
    qwen2_vl_text"""
_HALF_MROPE_TYPES = ("glm4v_moe_text", "glm4v_text", "glm_ocr_text")
_HALF_MROPE = _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
_EXTRA_SETTINGS = {
    **{name: {"rope_parameters": _MROPE} for name in _MROPE_TYPES.split()},
    **{name: {"rope_parameters": _HALF_MROPE} for name in _HALF_MROPE_TYPES},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16, "num_key_value_heads": 4},
    "emu3": {"vocabulary_map": {"<image>": 500, "<|extra_200|>": 501}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 32},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
    },
    "gemma3n_text": {"layer_types": _SLIDING, "num_kv_shared_layers": 2},
    "gemma3n_vision": {"model_args": {"channel_multiplier": 0.05}},
    "gemma4_text": {"layer_types": _SLIDING, "num_kv_shared_layers": 2, "global_head_dim": 32},
    "glm5_next_text": {"index_kpool": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "4/8",
        "image_grid_pinpoints": [[336, 336]],
    },
    "granite_speech_encoder": {"hidden_dim": HIDDEN_SIZE},
    "granite_speech_plus_encoder": {"hidden_dim": HIDDEN_SIZE},
    "granitemoehybrid": {"layer_types": _HYBRID, "attention_multiplier": 0.25},
    "hunyuan_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {
        "num_global_layers": 1,
        "intermediate_layers_indices": [1],
        "image_size": 28,
        "vision_output_dim": 128,
    },
    "molmo2_adapter": {"vision_feature_layer": [3, 1]},
    "molmo3_adapter": {"vision_feature_layer": [3, 1]},
    "muse_glimmer": {"out_hidden_size": 4 * HIDDEN_SIZE},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen2_vl_vision": {"embed_dim": 64},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [8, 8]},
    "rwkv": {"rescale_every": 2},
    "step3p5": {"sliding_window": 8},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def create_tiny_config(model_type, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**(_get_tiny_settings(config_class()) | overrides))


def _get_setting(config, name):
    return vars(config).get(config.attribute_map.get(name, name))


def _get_tiny_settings(default_config):
    """Return the settings that shrink `default_config`, keeping one layer of each type."""
    layer_count = next(
        filter(
            None, (getattr(default_config, name, None) for name in _LAYER_COUNT_SETTINGS.split())
        ),
        None,
    )
    values = {
        field.name: _get_setting(default_config, field.name)
        for field in dataclasses.fields(default_config)
    }
    per_layer = {n: v for n, v in values.items() if isinstance(v, list) and len(v) == layer_count}
    layer_types = [str(row) for row in zip(*per_layer.values(), strict=True)]
    by_occurrence = sorted(
        range(len(layer_types)), key=lambda i: layer_types[:i].count(layer_types[i])
    )
    layers = sorted(by_occurrence[:LAYER_COUNT])
    settings = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = type(value)(**_get_tiny_settings(value))
        elif name in per_layer:
            size = _SIZE_BY_SETTING.get(name.removesuffix("_per_layer"))
            settings[name] = [size or value[layer] for layer in layers]
        elif name in _SIZE_BY_SETTING and (
            name in _REQUIRED_SETTINGS if value is None else value and value != -1
        ):
            settings[name] = _SIZE_BY_SETTING[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = 1 if name.startswith(("pad", "bos", "eos")) else VOCAB_SIZE - 1
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:  # latent attention has no grouped queries
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    return settings | _EXTRA_SETTINGS.get(default_config.model_type, {})


def create_tiny_model(model_type, multimodal=False, **overrides):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = create_tiny_config(model_type, **overrides)
        is_multimodal = multimodal or model_type in _MULTIMODAL_ONLY
        auto_class = AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM
        model = auto_class.from_config(config, dtype=torch.float32)
        _randomize_parameters(model)
    return model.eval().requires_grad_(False)


def save_tiny_architecture(directory, model_type, **overrides):
    create_tiny_model(model_type, **overrides).save_pretrained(directory)
    save_tokenizer(directory, "gpt2")
    return directory


@torch.no_grad()
def _randomize_parameters(model):
    """Use variance-preserving matrices, and move norm gains and biases away from 1 and 0."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_buffer_table = tensor.ndim > 1 and not isinstance(tensor, torch.nn.Parameter)
        owner = model.get_submodule(name.rpartition(".")[0])
        if is_buffer_table or not tensor.is_floating_point():
            continue
        if isinstance(owner, torch.nn.Embedding) or owner is model.get_output_embeddings():
            tensor.normal_(0, 2 / HIDDEN_SIZE**0.5)
        elif tensor.ndim > 1 and isinstance(owner, Conv1D):
            tensor.normal_(0, len(tensor) ** -0.5)
        elif tensor.ndim > 1 and not name.endswith(("A_log", "bias")):
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
        tensor.copy_(tensor.bfloat16())  # as real models are stored

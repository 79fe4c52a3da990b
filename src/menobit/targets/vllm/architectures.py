"""Which model types vLLM loads, and under which class name.

benchmarks/vllm_architectures.py checks each entry against vLLM's own model classes.
"""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.model_directory import list_configs

VLLM_VERSION = "0.36"
# Model types that are in vLLM's registry.
_REGISTERED_TYPES = """
    afmoe apertus arcee axk1 beam blip-2 bloom cohere cohere2 cohere2_moe cohere2_vision
    cohere_compass cwm deepseek_v2 deepseek_v3 deepseek_v32 emu3 ernie4_5 ernie4_5_moe exaone
    exaone4 exaone4_5 exaone_moe falcon falcon_h1 flex_olmo gemma gemma2 gemma3 gemma3_text gemma3n
    gemma3n_text gemma4 gemma4_text gemma4_unified glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe
    glm_moe_dsa glm_ocr glmasr gpt_bigcode gpt_neox gptj granite granite4_vision granite_docling
    granite_speech granite_speech_plus granite_swa hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3
    hyperclovax idefics3 internlm3 internvl iquestcoder jais2 kolibri1 lfm2 lfm2_moe lfm2_vl lfm3
    lfm3_vl llama llava llava_next llava_next_video llava_onevision longcat_flash mellum
    mimo_v2_flash minicpm3 minicpm5_moe minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 ministral3
    mistral mistral3 mixtral modernbert-decoder muse_glimmer nemotron nemotron_h olmo olmo2 olmo3
    olmoe omniasr opt paddleocr_vl phi phi3 phimoe qwen2 qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl
    qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_asr qwen3_moe qwen3_next qwen3_vl
    qwen4_exp qwen4_exp_text qwen4_moe sarvam_mla seed_oss smollm3 smolvlm stablelm starcoder2
    vaultgemma vibevoice_asr youtu
"""
REGISTERED = frozenset(_REGISTERED_TYPES.split())
# Model types that are not registered, but support its Transformers backend and load in it.
_FALLBACK_TYPES = """
    apertus1p5_text axk2 aya_vision bert-generation bitnet codegen cohere_compass_text cosmos3_omni
    ctrl doge dots1 fuyu gemma4_unified_text glm46v glmga got_ocr2 helium hyperclovax_vision_v2
    idefics2 kolibri1_1 lighton_ocr ministral moshi nanochat ovis2 persimmon solar_open
    video_llama_3 video_llava vipllava
"""
FALLBACK = frozenset(_FALLBACK_TYPES.split())
# Types of language model that load with a packed embedding, if the head is not tied to it.
_PACKED_EMBEDDING_TYPES = """
    apertus apertus1p5_text arcee axk1 axk2 beam bitnet codegen cohere_compass_text ctrl cwm
    deepseek_v2 deepseek_v3 deepseek_v32 doge dots1 emu3_text_model ernie4_5 ernie4_5_moe exaone
    exaone4 exaone_moe flex_olmo gemma3_text gemma4_text glm glm4 glm4_moe_lite glm4v_text
    glm_moe_dsa glm_ocr_text gpt_bigcode gpt_neox gptj granite granite4_vision_text
    granite_docling_text granite_swa helium hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text
    hyperclovax internlm3 iquestcoder jais2 kolibri1 kolibri1_1 lfm3 llama mellum mimo_v2_flash
    minicpm5_moe minimax_m2 ministral ministral3 mistral modernbert-decoder moshi nanochat
    nemotron_h olmo olmo2 olmo3 olmoe paddleocr_vl_text persimmon phi phi3 qwen2 qwen2_5_vl_text
    qwen2_moe qwen2_vl_text qwen3 qwen3_moe qwen3_vl_text sarvam_mla seed_oss smollm3 solar_open
    stablelm starcoder2 youtu
"""
PACKED_EMBEDDING = frozenset(_PACKED_EMBEDDING_TYPES.split())
# These model classes ignore `tie_word_embeddings`. Most then drop a stored head, or leave their
# own uninitialized, with no error.
_ALWAYS_TIED_TYPES = """
    bert-generation bloom cohere cohere2 cohere2_moe cohere2_vision cohere_compass gemma2 gemma3n
    gemma3n_text lfm2 lfm2_moe lfm2_vl qwen3_asr
"""
_ALWAYS_TIED = frozenset(_ALWAYS_TIED_TYPES.split())
_NEVER_TIED_TYPES = """
    afmoe beam deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa
    longcat_flash mimo_v2_flash minimax_m2 muse_glimmer phimoe qwen3_next qwen4_exp qwen4_exp_text
    qwen4_moe qwen4_moe_text
"""
_NEVER_TIED = frozenset(_NEVER_TIED_TYPES.split())
# vLLM builds these heads without the quantization config, or without a name to look up in it.
_FLOAT_HEAD_TYPES = """
    bloom exaone_moe falcon_h1 modernbert-decoder opt phimoe qwen3_next
"""
_FLOAT_HEAD = frozenset(_FLOAT_HEAD_TYPES.split())
# The classes for other tasks than text generation that are known to load completely.
_TASK_CLASSES = {
    "Gemma3TextModel",
    "WhisperForConditionalGeneration",
    *(
        family + head
        for family in ("Bert", "ModernBert", "Roberta", "XLMRoberta")
        for head in ("Model", "ForSequenceClassification", "ForTokenClassification")
    ),
}
_ADAPTED_TYPES = ("gemma2", "llama", "mistral", "qwen2", "qwen3")
_ADAPTED_SUFFIXES = ("Model", "ForSequenceClassification", "ForCausalLM")
# vLLM's name for a model type's class, where transformers has another.
_CLASS_NAMES = {
    "exaone_moe": "ExaoneMoEForCausalLM",
    "minicpm5_moe": "MiniCPM5MoEForCausalLM",
    "phimoe": "PhiMoEForCausalLM",
    "sarvam_mla": "SarvamMLAForCausalLM",
}
_NEEDS_PUBLISHED_KEYS = "needs the publisher's tensor keys, which transformers does not save"
# Model types that are in the registry, and why they do not load.
_REFUSAL_CAUSES = {
    "deepseek_v4": _NEEDS_PUBLISHED_KEYS,
    "kimi_k25": _NEEDS_PUBLISHED_KEYS,
    "laguna": "leaves its routers' e_score_correction_bias unloaded, with no error",
}
_ROUTER = "scoring_func topk_method"
# By config type: settings that vLLM's model class reads, and transformers has no default for.
_REQUIRED_SETTINGS = {
    "afmoe": "n_group route_norm score_func topk_group",
    "deepseek_v3": _ROUTER,
    "deepseek_v32": _ROUTER,
    "glm4_moe": "head_dim",
    "glm4_moe_lite": "first_k_dense_replace topk_method",
    "glm4v_moe_text": "head_dim use_qk_norm",
    "glm_moe_dsa": _ROUTER,
    "hy_v3": "expert_hidden_dim first_k_dense_replace route_norm",
    "lfm2": "block_dim conv_dim",
    "longcat_flash": "mla_scale_kv_lora mla_scale_q_lora zero_expert_type",
    "mimo_v2_flash": "hybrid_layer_pattern layernorm_epsilon moe_layer_freq",
    "minimax_m2": "rotary_dim scoring_func",
    "qwen3_asr_encoder": "conv_chunksize",
    "qwen4_exp_text": "output_gate_type",
    "qwen4_exp_vision": "deepstack_visual_indexes",
    "qwen4_moe_text": "output_gate_type",
    "qwen4_moe_vision": "deepstack_visual_indexes",
}
# By config type: flags without which vLLM's model class and the checkpoint have different tensors.
_REQUIRED_FLAGS = {
    "glm4v_text": "attention_bias",
    "hy_v3": "qk_norm",
    "minimax_m2": "use_routing_bias",
    "phimoe": "attention_bias lm_head_bias",
}


def get_architecture(source: PretrainedModelReader) -> str | None:
    """Return the class name by which vLLM selects its model, if transformers has another."""
    return _CLASS_NAMES.get((source.multimodal or source).config.model_type)


def uses_fallback(source: PretrainedModelReader) -> bool:
    return (source.multimodal or source).config.model_type in FALLBACK


def reads_packed_embedding(source: PretrainedModelReader) -> bool:
    return source.task.is_generation and source.config.model_type in PACKED_EMBEDDING


def reads_packed_head(source: PretrainedModelReader) -> bool:
    """Whether vLLM would load the head packed, if it were not tied to the embedding."""
    is_always_tied = not _ALWAYS_TIED.isdisjoint(_list_model_types(source))
    return not is_always_tied and source.config.model_type not in _FLOAT_HEAD


def reads_only_floats(source: PretrainedModelReader, name: str) -> bool:
    if name == source.head != source.embedding:
        return not reads_packed_head(source)
    return source.config.model_type == "minicpm3" and ".q_a_proj." in name


def _list_model_types(source: PretrainedModelReader) -> list[str]:
    """Return the outer type, and the language model's if vLLM selects a class for it too."""
    outer_type, text_type = (
        (source.multimodal or source).config.model_type,
        source.config.model_type,
    )
    # A wrapper such as LLaVA's takes any language model.
    is_causal_lm = text_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_separate = is_causal_lm and not text_type.startswith(outer_type)
    return [outer_type, text_type] if is_separate else [outer_type]


def _get_task_incompatibility(source: PretrainedModelReader) -> str | None:
    """vLLM also adapts its own language models to embedding and sequence classification."""
    model_type = source.config.model_type
    is_decoder = model_type in _ADAPTED_TYPES
    if source.architecture in _TASK_CLASSES or (
        is_decoder and source.architecture.endswith(_ADAPTED_SUFFIXES)
    ):
        return None
    return f"vLLM {VLLM_VERSION} is not known to load {source.architecture}; try --for torch"


def get_incompatibility(source: PretrainedModelReader) -> str | None:
    """Return why vLLM would not load the complete model in any format, or None."""
    config = (source.multimodal or source).config
    if not source.task.is_generation and (reason := _get_task_incompatibility(source)):
        return reason
    if source.architecture in _TASK_CLASSES:
        return None
    is_tied = source.head == source.embedding
    for model_type in _list_model_types(source):
        if cause := _REFUSAL_CAUSES.get(model_type):
            return f"for type {model_type!r}, vLLM {VLLM_VERSION} {cause}"
        if model_type in (_NEVER_TIED if is_tied else _ALWAYS_TIED):
            head = "a tied head" if is_tied else "an untied head"
            return f"it has {head}, which vLLM's class for type {model_type!r} does not load"
        if model_type not in REGISTERED | FALLBACK:
            return (
                f"vLLM {VLLM_VERSION} is not known to load type {model_type!r}, in a model class "
                "of its own or in its Transformers backend; try --for torch"
            )
    for part in list_configs(config):
        required = _REQUIRED_SETTINGS.get(part.model_type, "").split()
        if missing := [name for name in required if getattr(part, name, None) is None]:
            return f"its config.json lacks {', '.join(missing)}, which vLLM's model class reads"
        flags = _REQUIRED_FLAGS.get(part.model_type, "").split()
        if unset := [name for name in flags if not getattr(part, name, False)]:
            return f"vLLM's model class needs {', '.join(unset)} to be true in its config.json"
    return None

"""Any architecture of Transformers, tiny and with random weights. The census and the tests of families use these."""

import copy
import dataclasses
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig

VOCABULARY, WIDTH, HEADS, HEAD_WIDTH, WINDOW = 97, 32, 4, 8, 5
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size "
    "encoder_vocab_size unpadded_vocab_size ngram_vocab_size_base",
    WIDTH: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size cross_attention_hidden_size "
    "hidden_dim hidden_size_global audio_hidden_size encoder_hidden_size mamba_d_ssm projection_dim "
    "adapter_in_dim adapter_out_dim adapter_input_size adapter_output_size "
    "out_hidden_size text_hidden_size codebook_dim",
    48: "intermediate_size ffn_dim n_inner d_ff d_inner dff dim_ff ffn_hidden_size encoder_ffn_dim decoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size feed_forward_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank mamba_d_head "
    "mamba_head_dim",
    HEAD_WIDTH: "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim "
    "global_head_dim swa_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim state_size mamba_d_state "
    "ssm_state_size hidden_size_per_layer_input laurel_rank attention_head_size router_hidden_size mamba_chunk_size",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads linear_num_heads mamba_n_heads "
    "mamba_num_heads linear_num_value_heads index_n_heads swa_num_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads o_groups",
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    WINDOW: "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS: tuple[str, ...] = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_DEPTHS += ("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "swa_num_key_value_heads", "num_global_key_value_heads")
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_AUTO_CLASSES = {"causal": "AutoModelForCausalLM", "seq2seq": "AutoModelForSeq2SeqLM"}
_AUTO_CLASSES |= {"vision": "AutoModelForImageTextToText"}

# What an architecture needs beyond the common sizes, for its own sizes to agree with each other.
_MIXED = ["linear_attention", "full_attention"]
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4}
_NEEDS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "num_hidden_layers": 2},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "falcon_h1": {"mamba_d_head": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _MIXED},
    "hunyuan_v1_dense": {"head_dim": HEAD_WIDTH},
    "hunyuan_vl_text": {"head_dim": HEAD_WIDTH},
    "hunyuan_v1_moe": {"head_dim": HEAD_WIDTH},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": HEAD_WIDTH},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "attn_layers": ["local"] * 2, "axial_pos_embds": False},
    "t5": {"decoder_start_token_id": 1},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 1, "depths": [1] * 7},
    "udop": {"decoder_start_token_id": 1},
    "xlstm": {"num_blocks": 2, "hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def language_models() -> list[tuple[str, str]]:
    """The task and the model type of each language model."""
    auto = transformers.models.auto.modeling_auto
    mappings: dict[str, Any] = {
        "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    # Some are listed as language models too.
    listed = {name for mapping in mappings.values() for name in mapping.values()}
    vision = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    mappings["vision"] = {model_type: name for model_type, name in vision.items() if name not in listed}
    return [(task, model_type) for task, mapping in mappings.items() for model_type in sorted(mapping)]


def tiny_config(model_type: str, **changes: Any) -> PreTrainedConfig:
    return _tiny(AutoConfig.for_model(model_type), **changes)


def tiny_language_model(task: str, model_type: str, attention: str | None = None) -> Any:
    config = tiny_config(model_type)
    if task == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if isinstance(getattr(config, "decoder", None), PreTrainedConfig) and hasattr(
        config.decoder, "add_cross_attention"
    ):
        config.decoder.is_decoder = config.decoder.add_cross_attention = True
    return build(getattr(transformers, _AUTO_CLASSES[task]), config, attention)


def build(auto_class: Any, config: PreTrainedConfig, attention: str | None = None) -> Any:
    """The same arguments give the same weights, which are large enough that attention is far from uniform."""
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation=attention, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(0, 0.2 if weight.ndim < 4 else 1.2 / weight.shape[1:].numel() ** 0.5)
            elif name.endswith(("bias", "sinks")) and weight.is_floating_point():
                weight.add_(torch.randn_like(weight) * 0.1)
    return model


def _tiny(default: Any, **changes: Any) -> Any:
    return type(default)(**_shrunk(default) | copy.deepcopy(_NEEDS.get(default.model_type, {})) | changes)


def _shrunk(default: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(default)]
    values = {name: vars(default).get(name) for name in names}
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    depth = next((values[name] for name in _DEPTHS if isinstance(values.get(name), int)), None)
    patterns = {
        name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == depth
    }
    # One layer of each kind, and at least two.
    kinds = list(zip(*(map(repr, pattern) for pattern in patterns.values()), strict=True)) or [()]
    layers = sorted({kinds.index(kind) for kind in kinds})[:4]
    layers = layers if len(layers) > 1 else layers * 2

    settings: dict[str, Any] = {name: [pattern[layer] for layer in layers] for name, pattern in patterns.items()}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _tiny(value)
        elif name in _SPECIAL_TOKENS:
            settings[name] = _SPECIAL_TOKENS[name]
        elif isinstance(value, bool) or not isinstance(value, int):
            continue
        elif name in _DEPTHS:
            settings[name] = len(layers)
        elif name in _KEY_HEADS:
            settings[name] = HEADS if value == values.get("num_attention_heads", value) else 2
        elif name in _SIZE_OF and value and declared[name] is not None:
            settings[name] = _SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
            settings[name] = VOCABULARY - 1
    if "mrope_section" in (getattr(default, "ignore_keys_at_rope_validation", None) or ()):
        # Time, height and width share a head's rotated pairs.
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
        settings |= {"rope_parameters": rope} if "rope_type" in (default.rope_parameters or rope) else {}
    return settings

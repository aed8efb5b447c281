"""Tiny random models, and inputs for them."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 97
PAD = 0
# Large weights make attention far from uniform, so that a wrong formula cannot pass.
SHARED = {"vocab_size": VOCABULARY, "initializer_range": 0.25, "pad_token_id": PAD, "bos_token_id": 1}
DECODER = {
    **SHARED,
    "eos_token_id": None,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
SETTINGS = {
    "llama": DECODER,
    "mixtral": {**DECODER, "num_local_experts": 4},
    "mistral": {**DECODER, "sliding_window": 5},
    "gpt2": {**SHARED, "eos_token_id": None, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 512},
}


def tiny_config(family="llama", **changes):
    return AutoConfig.for_model(family, **{**SETTINGS.get(family, DECODER), **changes})


def tiny_model(family="llama", attention=None, seed=0, **changes):
    """A stock model. The same arguments give the same weights."""
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(family, **changes), attn_implementation=attention).eval()


def tiny_tokenizer(*words):
    """Token `i` is the word `wi`, except for the given words, which start at 3."""
    names = [f"w{index}" for index in range(VOCABULARY)]
    names[3 : 3 + len(words)] = words
    tokenizer = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", padding_side="left")


def prompt(*lengths, seed=0, device="cpu"):
    """A left-padded batch with a row of each length."""
    width = max(lengths)
    ids = torch.randint(3, VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids.masked_fill(mask == 0, PAD).to(device), "attention_mask": mask.to(device)}

"""What `make bench` generates. Each workload differs from the headline in one way, or in its model."""

import shutil
from dataclasses import dataclass, field, replace
from typing import Any

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper climbed the stairs each evening, lit the lamp and wrote the weather in her book. "
# A layer's share is its attention weights and its output.
EVERYTHING, ONE_LAYER, NOTHING = "everything", "one layer", "nothing"
REQUESTS = (EVERYTHING, ONE_LAYER, NOTHING)


@dataclass(frozen=True)
class Workload:
    title: str
    checkpoint: str = CHECKPOINT
    dtype: str = "float32"
    batch: int = 1
    prompt_tokens: int = 64
    new_tokens: int = 32
    beams: int = 1
    rounds: int = 3
    # For nnsight: the list of blocks, and a block's attention module.
    blocks: str = "model.layers"
    attention: str = "self_attn"
    # Whether the prompt is captured too. A long one's attention weights would not fit in memory.
    captures_prompt: bool = True
    model_type: str = "llama"
    # A model with these sizes stands in for the checkpoint when weights are random.
    shape: dict[str, Any] = field(default_factory=dict)
    has_random_weights: bool = False
    device: str = "cpu"

    def suits_llama_cpp(self) -> bool:
        """`llama-bench` decodes one sequence, and its usual builds have no fast bfloat16."""
        is_plain = (self.batch, self.beams, self.dtype, self.device) == (1, 1, "float32", "cpu")
        return (
            is_plain
            and self.captures_prompt
            and self.model_type in ("llama", "gpt2")
            and shutil.which("llama-bench") is not None
        )


def llama_shape(
    words: int, width: int, inner: int, depth: int, heads: int, kv_heads: int, tied: bool
) -> dict[str, Any]:
    return {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


_SMALL = Workload("SmolLM2-135M", shape=llama_shape(49152, 576, 1536, 30, 9, 3, True))

HEADLINE = "headline"
WORKLOADS = {
    HEADLINE: replace(_SMALL, new_tokens=64, rounds=7),
    "bfloat16": replace(_SMALL, title="in bfloat16", dtype="bfloat16"),
    "batch": replace(_SMALL, title="batch 8", batch=8),
    "long": replace(_SMALL, title="1,024 prompt tokens", prompt_tokens=1024),
    "gpt2": Workload("GPT-2", "openai-community/gpt2", model_type="gpt2", blocks="transformer.h", attention="attn"),
    "large": Workload(
        "0.5B parameters", shape=llama_shape(151936, 896, 4864, 24, 14, 2, True), has_random_weights=True
    ),
    "experts": Workload(
        "2 of 16 experts",
        model_type="mixtral",
        shape=llama_shape(32000, 768, 1024, 12, 12, 4, False) | {"num_local_experts": 16, "num_experts_per_tok": 2},
        has_random_weights=True,
    ),
    "t5": Workload(
        "t5-small, 4 beams",
        "google-t5/t5-small",
        model_type="t5",
        beams=4,
        blocks="decoder.block",
        attention="layer.0.SelfAttention",
    ),
}

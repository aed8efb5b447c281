"""Working on a dynamic copy of a static cache that the caller passed.

Prefill then sees real keys only, and the step runs over pooled buffers, as in any other call.
"""

from typing import Any

from transformers import DynamicCache

from ..compat.caches import held_states, set_states


def dynamic_copy(static: Any, config: Any) -> DynamicCache:
    dynamic = DynamicCache(config=config)
    copy_contents(static, dynamic)
    return dynamic


def copy_contents(source: Any, target: Any) -> None:
    for source_layer, target_layer in zip(source.layers, target.layers, strict=True):
        if length := int(source_layer.get_seq_length()):
            set_states(target_layer, *held_states(source_layer), length)

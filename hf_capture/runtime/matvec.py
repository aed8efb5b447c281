"""One-row `linear` calls on the CPU, rewritten as multiply-and-sum for Inductor to generate.

Decoding one sequence reads every weight once, so memory bandwidth is the limit. BLAS falls well short of it on
some processors. The generated loop does not, and it fuses with its neighbours.
"""

from typing import Any

import torch
from torch import fx, nn

from ..compat.compiler import example_value

# A core fetches from several distant addresses faster than from one, and Inductor reads equal slabs in one loop.
SLABS = 4
# Each slab adds to the compile time, which a small weight does not repay.
SMALLEST_SPLIT_WEIGHT = 2**19


def rewrite_one_row_linears(module: fx.GraphModule) -> None:
    graph = module.graph
    tracer = fx.proxy.GraphAppendingTracer(graph)
    for node in list(graph.nodes):
        if node.target is nn.functional.linear and not node.kwargs and _is_one_cpu_row(node):
            with graph.inserting_before(node):
                operands = [fx.Proxy(arg, tracer) for arg in node.args if isinstance(arg, fx.Node)]
                node.replace_all_uses_with(_multiply_and_sum(example_value(node.args[1]), *operands).node)
            graph.erase_node(node)
    module.recompile()


def _is_one_cpu_row(node: fx.Node) -> bool:
    row, weight, result = example_value(node.args[0]), example_value(node.args[1]), example_value(node)
    return (
        result.device.type == "cpu"
        and result.dtype in (torch.float32, torch.bfloat16, torch.float16)
        # Autocast and quantized weights have rules of their own for `linear`.
        and row.dtype == weight.dtype == result.dtype
        and not hasattr(weight, "__tensor_flatten__")
        and weight.ndim == 2
        and all(isinstance(size, int) and size == 1 for size in row.shape[:-1])
        and all(isinstance(size, int) for size in weight.shape)
    )


def _multiply_and_sum(example_weight: torch.Tensor, row: Any, weight: Any, bias: Any = None) -> Any:
    rows = len(example_weight)
    slab = rows // SLABS if example_weight.numel() >= SMALLEST_SPLIT_WEIGHT and rows >= SLABS else rows
    row = row.float().unsqueeze(-2)
    sums = [(row * weight[start : start + slab]).sum(-1) for start in range(0, rows, slab)]
    result = torch.cat(sums, -1) if len(sums) > 1 else sums[0]
    return (result if bias is None else result + bias).to(example_weight.dtype)

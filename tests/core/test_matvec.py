import pytest
import torch
from hf_capture.runtime.matvec import rewrite_one_row_linears
from torch.nn.functional import linear

from hf_capture.compat.decorators import with_own_code


def rewritten(*operands):
    """The result, and whether the graph still calls `linear`."""
    graphs = []

    def backend(graph, example_inputs):
        rewrite_one_row_linears(graph)
        graphs.append(graph.graph)
        return graph

    function = with_own_code(lambda *args: linear(*args))
    result = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*operands)
    return result, any(node.target is linear for node in graphs[0].nodes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 8, 1024, 1027])
def test_one_row_gives_the_same_product(rows, dtype):
    row, weight, bias = torch.randn(1, 1, 512) / 20, torch.randn(rows, 512), torch.randn(rows)
    for operands in ((row, weight), (row, weight, bias)):
        operands = [operand.to(dtype) for operand in operands]
        result, calls_linear = rewritten(*operands)
        assert not calls_linear
        torch.testing.assert_close(result, linear(*(operand.double() for operand in operands)).to(dtype))


def test_a_batch_is_left_to_blas():
    assert rewritten(torch.randn(2, 1, 8), torch.randn(4, 8))[1]

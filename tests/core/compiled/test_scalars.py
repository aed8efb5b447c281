from contextlib import nullcontext

import pytest
import torch

from hf_capture import dynamic_scalars
from hf_capture.testing import assert_compiles_at_most
from tests.helpers.reference import CountingBackend


def check(function, *calls, ints=(), backend="aot_eager"):
    counting = CountingBackend(backend)
    compiled = dynamic_scalars(torch.compile(function, backend=counting, fullgraph=True), ints=ints)
    with assert_compiles_at_most(1):
        for args in calls:
            torch.testing.assert_close(compiled(*args), function(*args), rtol=0, atol=0)
    assert len(counting.runs) == len(calls)


@pytest.mark.parametrize("operation", [torch.add, torch.sub, torch.mul, torch.div])
@pytest.mark.parametrize(
    "kinds",
    [(float, float), (int, int), (int, float), (float, int)],
    ids=lambda kinds: kinds[0].__name__ + kinds[1].__name__,
)
def test_fifty_values_of_scalars_alone_compile_once(operation, kinds):
    calls = [(kinds[0](1.1 * value - 7), kinds[1](value * 1.3 + 1)) for value in range(50)]
    check(lambda a, b: operation(a, b), *calls, ints=("a", "b"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32], ids=str)
def test_a_number_does_not_change_the_dtype_that_eager_code_gives(dtype):
    x = torch.full((3,), 3, dtype=dtype)
    check(lambda x, a, n: (x * a, x + n, x / n, a - x, x * (a * 2 + n)), (x, 0.25, 2), (x, 0.75, 4), ints="n")


def test_alpha():
    x = torch.arange(3.0)
    calls = [(x, value / 4) for value in range(10)]
    with pytest.raises(TypeError, match=r"x \+ a \* y") if torch.__version__ < "2.13" else nullcontext():
        check(lambda x, a: torch.add(x, x, alpha=a), *calls)
    check(lambda x, a: x + a * x, *calls)


def test_keywords_defaults_and_containers_with_inductor():
    def function(x, /, scales, *, shift=0.5, **more):
        return x * scales["a"][0] + shift + more["n"]

    counting, x = CountingBackend("inductor"), torch.arange(3.0)
    compiled = dynamic_scalars(torch.compile(function, backend=counting, fullgraph=True), ints=["n"])
    for scale, options in ((2.0, {"n": 1}), (3.0, {"n": 4, "shift": 0.25})):
        torch.testing.assert_close(compiled(x, {"a": [scale]}, **options), function(x, {"a": [scale]}, **options))
    assert len(counting.graphs) == 1


def test_other_ints_and_flags_stay_as_they_are():
    size, flag, a = dynamic_scalars(lambda size, flag, a: (size, flag, a), ints="flag")(3, True, 0.5)
    assert type(size) is int and flag is True and a.shape == ()


def test_an_unknown_name():
    with pytest.raises(ValueError, match=r"ints names \['m'\], but the function's parameters are \['x', 'n'\]"):
        dynamic_scalars(lambda x, n: x, ints=["m"])

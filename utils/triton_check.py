"""Have Inductor write a block's Triton code for an H100, and compile it for sm_90, on a machine with no GPU.

The block is Llama 3.1 8B's. It is traced on the meta device, and then given fake CUDA tensors. Nothing runs.
This needs a CUDA build of torch, and stands in for torch's questions to the driver, so it has a process of its own.
"""

import re
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache, LlamaConfig

from hf_capture import CaptureModel
from utils.meta_device import LLAMA_8B, decode

H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    gcnArchName="",
    shared_memory_per_block_optin=232448,
)


def block_graph(batch: int) -> tuple[Any, list[Any]]:
    with torch.device("meta"):
        sizes: dict[str, Any] = LLAMA_8B | {"num_hidden_layers": 1}
        config = LlamaConfig(**sizes)
        model = CaptureModel.from_config(config, dtype=torch.bfloat16).eval()
    cache, found = DynamicCache(), []
    states = torch.empty(batch, 8, 64, 128, device="meta", dtype=torch.bfloat16)
    cache.update(states, states, 0)

    def keep(graph: Any, inputs: Any) -> Any:
        found.append((graph, [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]))
        return graph

    with torch.no_grad():
        decode(model, cache, batch, [64], 128, backend=keep)
    return found[0]


def wrapper_code(graph: Any, examples: list[Any]) -> str:
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering

    class Generated(BaseException):
        pass

    def stop(lowering: Any) -> None:
        raise Generated(lowering.codegen()[0].value)

    mode = next(one.fake_mode for one in examples if hasattr(one, "fake_mode"))
    with mode:
        inputs = [
            torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device="cuda:0")
            if isinstance(one, torch.Tensor)
            else one
            for one in examples
        ]
    with mock.patch.object(GraphLowering, "compile_to_module", stop), torch.no_grad():
        try:
            with torch._guards.tracing(torch._guards.TracingContext(mode)):
                compile_fx(
                    graph,
                    inputs,
                    config_patches={
                        "force_disable_caches": True,
                        "shape_padding": False,
                        "joint_graph_constant_folding": False,
                    },
                )
        except Generated as generated:
            return str(generated.args[0])
    raise RuntimeError("Inductor generated no code.")


def compile_kernels(code: str) -> None:
    import triton
    from torch._inductor.codecache import PyCodeCache
    from triton.backends.compiler import GPUTarget

    for name, source in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL):
        kernel = getattr(PyCodeCache.load(source), name)
        meta, config = kernel.triton_meta, kernel.configs[0]
        constants = meta["constants"] | {key: value for key, value in config.kwargs.items() if key in meta["signature"]}
        given = triton.compiler.ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
        built = triton.compile(given, target=GPUTarget("cuda", 90, 32), options={"num_warps": config.num_warps})
        print(f"{len(built.asm['cubin']):8,} bytes  {name}")


def main() -> None:
    if torch.version.cuda is None:
        sys.exit("This needs a CUDA build of torch, though no GPU.")
    graphs = {batch: block_graph(batch) for batch in (1, 8)}
    from torch._dynamo.device_interface import CudaInterface
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    answers = {"device_count": 1, "current_device": 0, "get_device_properties": H100}
    answers |= {"get_device_capability": (9, 0), "is_bf16_supported": True, "_lazy_init": None}
    for name, answer in answers.items():
        for owner in (torch.cuda, CudaInterface):
            mock.patch.object(owner, name, mock.Mock(return_value=answer), create=True).start()
    mock.patch("torch._subclasses.fake_tensor.init_gpu_context").start()
    mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu").start()
    mock.patch("torch._inductor.scheduler.has_triton", return_value=True).start()
    mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="sm_90").start()
    for batch, (graph, examples) in graphs.items():
        code = wrapper_code(graph, examples)
        print(f"Batch {batch}: {code.count('.run(')} Triton launches and {code.count('extern_kernels.')} of cuBLAS")
        compile_kernels(code)


if __name__ == "__main__":
    main()

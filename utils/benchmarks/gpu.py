"""Time `generate` on a GPU, with random bfloat16 weights in the shape of Llama 3.1 8B.

All contenders share one process and one set of weights, and take turns one call at a time. Results print as they come.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
import transformers

from hf_capture import Apply, CaptureModel, Select, Steer
from hf_capture.testing.assertions import stock_copy
from utils.benchmarks.workloads import llama_shape

SHAPES = {"8b": llama_shape(128256, 4096, 14336, 32, 32, 8, False), "toy": llama_shape(97, 64, 96, 2, 4, 2, False)}
EVERYTHING = {"output_attentions": True, "output_hidden_states": True}
PROMPT_TOKENS = 64
# Our error against float32 may be this many times that of stock in bfloat16.
MOST_ERROR = 1.5

say = partial(print, flush=True)


class Bench:
    def __init__(self, shape: str, device: str, backend: str) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            config = transformers.LlamaConfig(**SHAPES[shape], max_position_embeddings=8192)
            self.ours = CaptureModel.from_config(config, dtype=torch.bfloat16).eval()
            self.ids = torch.randint(3, config.vocab_size, (8, PROMPT_TOKENS))
        self.stock, self.device = stock_copy(self.ours), torch.device(device)
        self._compiling = transformers.CompileConfig(backend=backend, fullgraph=True)

    def generate(self, model: Any, tokens: int, batch: int = 1, **options: Any) -> Any:
        ids = self.ids[:batch]
        options |= {"compile_config": self._compiling} if model is self.ours else {}
        options |= {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **options)

    def seconds(self, work: Callable[[], object]) -> float:
        self._wait()
        start = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start

    def limit(self) -> float:
        """The seconds to sum as many bytes as a step reads weights."""
        size = sum(one.nbytes for one in self.ours.parameters()) - self.ours.get_input_embeddings().weight.nbytes
        floats = torch.ones(size // 4, device=self.device)
        fastest = min(self.seconds(floats.sum) for _ in range(5))
        say(f"A step reads {size / 1e9:.2f} GB of weights. Summing as much takes {fastest * 1e3:.2f} ms.")
        return fastest

    @torch.no_grad()
    def require_right(self, batch: int) -> None:
        trace = self.generate(self.ours, 24, batch, **EVERYTHING).trace
        stock, exact = (one(trace.token_ids, **EVERYTHING) for one in (self.stock, copy.deepcopy(self.stock).float()))
        for member, axis in (("attentions", 3), ("hidden_states", 2)):
            ours, theirs, truth = (
                torch.stack(list(values)).narrow(axis, PROMPT_TOKENS, 23)
                for values in (getattr(trace, member).values(), stock[member], exact[member])
            )
            errors = [float((values - truth).norm() / truth.norm()) for values in (ours, theirs)]
            say(f"Batch {batch}, {member} of the steps: {errors[0]:.2%} from float32, and stock's are {errors[1]:.2%}.")
            if not errors[0] <= MOST_ERROR * errors[1]:
                raise SystemExit("Our values are further from float32 than rounding explains.")

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def contenders(bench: Bench) -> dict[str, tuple[int, Callable[[int], object]]]:
    """Each one's batch size, and its call for a number of new tokens."""
    direction = torch.nn.functional.normalize(torch.randn(bench.ours.config.hidden_size, 1), dim=0).to(bench.device)
    across, along = direction.bfloat16(), direction.bfloat16().T.contiguous()
    project = [Apply("model.layers.*", lambda states: states - states @ across * along)]
    to_cpu = dict.fromkeys(EVERYTHING, Select(device="cpu"))
    ours, stock = partial(bench.generate, bench.ours), partial(bench.generate, bench.stock)
    return {
        "hf_capture, capturing everything": (1, partial(ours, **EVERYTHING)),
        "hf_capture, capturing nothing": (1, ours),
        "hf_capture, everything, sent to the CPU": (1, partial(ours, **to_cpu)),
        "hf_capture, steering one layer": (1, partial(ours, edits=[Steer("model.layers.1", direction[:, 0])])),
        "hf_capture, a function at every layer": (1, partial(ours, edits=project)),
        "hf_capture, everything, batch 8": (8, partial(ours, batch=8, **EVERYTHING)),
        "stock, capturing everything": (1, partial(stock, **EVERYTHING)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long", type=int, default=1000, help="the new tokens of one long call")
    args = parser.parse_args()
    bench = Bench(args.shape, args.device, args.backend)
    name = torch.cuda.get_device_name() if bench.device.type == "cuda" else "A CPU"
    say(f"{name}; torch {version('torch')}, Transformers {version('transformers')}")
    for batch in (1, 8):
        first = bench.seconds(partial(bench.generate, bench.ours, 8, batch, **EVERYTHING))
        say(f"The first call at batch {batch} takes {first:.1f} s.")
        bench.require_right(batch)
    limit, calls = bench.limit(), contenders(bench)

    # A step's time is what 56 more tokens add to a call, which leaves out the prompt and the guarded first step.
    times: dict[str, list[tuple[float, ...]]] = {title: [] for title in calls}
    for _ in range(args.rounds + 1):
        for title, (_, call) in calls.items():
            times[title].append(tuple(bench.seconds(partial(call, tokens)) for tokens in (8, 64)))
    say("\n| | ms a step | of the limit | tokens/s, whole call of 64 + 64 |\n| --- | --- | --- | --- |")
    for title, (_, *pairs) in times.items():
        step = statistics.median((long - short) / 56 for short, long in pairs)
        speed = calls[title][0] * 64 / statistics.median(long for _, long in pairs)
        say(f"| {title} | {step * 1e3:.2f} | {limit / step:.0%} | {speed:.1f} |")
    for batch in (1, 8):
        call = partial(bench.generate, bench.ours, args.long, batch, **EVERYTHING)
        speeds = [batch * args.long / bench.seconds(call) for _ in range(2)]
        say(f"{args.long} new tokens at batch {batch}: {speeds[0]:.1f} tokens/s, and {speeds[1]:.1f} when repeated.")


if __name__ == "__main__":
    main()

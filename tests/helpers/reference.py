"""A capturing model beside its reference: stock, uncompiled Transformers with eager attention."""

import torch
from transformers import CompileConfig

from hf_capture import CaptureModel
from hf_capture.compat.compiler import named_backend
from hf_capture.testing.comparing import assert_same_outputs
from utils.steps import steps_of

from .tiny import tiny_model

EVERYTHING = {"output_attentions": True, "output_hidden_states": True}


class CountingBackend:
    """Proves how many graphs were compiled, and how many times they ran."""

    def __init__(self, name="eager"):
        self.name, self.graphs, self.runs = name, [], []

    def __call__(self, graph, example_inputs):
        self.graphs.append(graph)
        compiled = named_backend(self.name)(graph, example_inputs)

        def run(*inputs):
            self.runs.append([value.data_ptr() for value in inputs if isinstance(value, torch.Tensor)])
            return compiled(*inputs)

        return run


class Pair:
    def __init__(self, ours, stock, backend="eager"):
        self.ours, self.stock = ours, stock
        self.backend = CountingBackend(backend)
        # `backend` is for the tests' own uses of torch.compile. `generate` takes the route that users get.
        self.compile_config = CompileConfig(backend=backend)

    @property
    def steps(self):
        return steps_of(self.ours.get_base_model() if hasattr(self.ours, "get_base_model") else self.ours)

    @property
    def compiled_steps(self):
        return sum(step.is_compiled for step in self.steps)

    @property
    def graphs(self):
        return self.ours.compile_report().graphs

    @classmethod
    def tiny(cls, family="llama", backend="eager", attention=None, **changes):
        ours = CaptureModel.wrap(tiny_model(family, attention, **changes))
        return cls(ours, tiny_model(family, "eager", **changes), backend)

    def generate(self, inputs, **options):
        torch.manual_seed(1)
        options = {"max_new_tokens": 5, "compile_config": self.compile_config, **EVERYTHING, **options}
        return self.ours.generate(**inputs, **options)

    def reference(self, inputs, **options):
        torch.manual_seed(1)
        options = {"max_new_tokens": 5, **EVERYTHING, **options, "return_dict_in_generate": True}
        options.pop("compile_config", None)
        return self.stock.generate(**inputs, **options)

    def check_generate(self, inputs, compiled=True, ours_only=None, **options):
        """The result equals the reference's, and every step ran with all of its blocks compiled, or none did."""
        runs_before = self.compiled_steps
        out = self.generate(inputs, **{**options, **(ours_only or {})})
        assert_same_outputs(out, self.reference(inputs, **options), inputs.get("attention_mask"))
        steps = len(out.get("hidden_states") or out.decoder_hidden_states) - 1
        assert self.compiled_steps - runs_before == (steps if compiled else 0)
        return out

    def check_forward(self, inputs, model=None, **options):
        options = {**EVERYTHING, **options}
        with torch.no_grad():
            out = (self.ours if model is None else model)(**inputs, **options)
            assert_same_outputs(out, self.stock(**inputs, **options), inputs.get("attention_mask"))
        return out

"""Graph breaks and skipped frames at chosen places, and compiles that start from nothing."""

import torch


class Breaking(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        output = self.inner(*args, **kwargs)
        torch._dynamo.graph_break()
        return output


class Skipping(Breaking):
    def forward(self, *args, **kwargs):
        torch._dynamo.skip_frame()
        return self.inner(*args, **kwargs)


class Disabled(Breaking):
    @torch.compiler.disable
    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def interrupt(model, path, kind=Breaking):
    model.set_submodule(path, kind(model.get_submodule(path)))

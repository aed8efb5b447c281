"""The reference for an edit: the same change, made by a plain hook on the stock model."""

from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def hooked(model, path, change, positions=None, before=False):
    """`change(value, position)` gives the new value of one token, for all rows."""
    seen = 0

    def changed(value):
        nonlocal seen
        columns = enumerate(value.unbind(1), seen)
        seen += value.shape[1]
        return torch.stack([change(one, at) if positions is None or at in positions else one for at, one in columns], 1)

    def hook(module, args, output):
        return (changed(output[0]), *output[1:]) if isinstance(output, tuple) else changed(output)

    module = model.get_submodule(path)
    if before:
        handle = module.register_forward_pre_hook(lambda module, args: changed(args[0]))
    else:
        handle = module.register_forward_hook(hook, prepend=True)
    with handle:
        yield


def check_edits(pair, inputs, edits, *hooks, compiled=True, **options):
    with ExitStack() as stack:
        for hook in reversed(hooks):
            stack.enter_context(hooked(pair.stock, *hook))
        ours = {"edits": edits, "disable_compile": not compiled}
        return pair.check_generate(inputs, compiled, ours, output_logits=True, **options)

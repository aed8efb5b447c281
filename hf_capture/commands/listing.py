"""`hf-capture points` and `hf-capture show`."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import torch

from ..harvesting.manifest import NAME
from ..harvesting.reading import open_harvest
from ..model.loading import CaptureModel
from ..points.paths import modules_by_path, named_points, pattern_of
from ..trace.trace import Trace, in_words
from .common import load_config, progress, require_separate_files
from .terminal import printable, quoted

SHOWN_ROWS, SHOWN_CHARACTERS = 8, 400


def points(args: Namespace) -> int:
    config = load_config(args.model)
    # The modules are all that is needed, so no weights are fetched.
    with torch.device("meta"):
        model = CaptureModel.from_config(config)
    lines = {}
    for name in named_points(model):
        fields = {key: field for key, field in model._capture_table.named.items() if field.name == name}
        lines[name] = "; ".join(
            f"{key.removesuffix(name).replace('_', ' ')}layers {in_words(field.layout.numbers)}"
            + (f", {field.heads} heads" if field.heads else "")
            for key, field in fields.items()
        )
    kinds = defaultdict(list)
    for path, module in modules_by_path(model).items():
        kinds[pattern_of(path)].append(type(module).__name__)
    for pattern, names in kinds.items():
        lines[pattern] = ", ".join(dict.fromkeys(names)) + (f" x {len(names)}" if "*" in pattern else "")
    width = max(map(len, lines))
    print("\n".join(f"{name:<{width}}  {detail}".rstrip() for name, detail in lines.items()))
    return 0


def show(args: Namespace) -> int:
    if Path(args.file, NAME).is_file():
        if args.html:
            raise ValueError("--html draws a trace. For a harvest, call open_harvest(DIR)[index].to_html(FILE).")
        print(printable(repr(open_harvest(args.file, verify=True))))
        return 0
    require_separate_files(args.file, args.html)
    trace = Trace.load(args.file)
    print(printable(repr(trace)))
    count = 1 if trace._is_row or trace.mask is None else len(trace.mask)
    for index in range(min(count, SHOWN_ROWS)):
        row = trace if trace._is_row else trace.row(index)
        for side, ids in (("encoder", row.encoder_token_ids), ("decoder", row.token_ids)):
            if ids is not None:
                text = "|".join(row._labels(side, len(ids)))
                shown = quoted(text[:SHOWN_CHARACTERS]) + " ..." * (len(text) > SHOWN_CHARACTERS)
                print(f"row {index}{', encoder' * (side == 'encoder')}: {shown}")
    if count > SHOWN_ROWS:
        print(f"... and {count - SHOWN_ROWS} more rows")
    if args.html:
        trace.to_html(args.html, row=args.row)
        progress(f"Wrote {args.html}")
    return 0

"""`harvest`: checking a request, and setting up its job."""

import os
import secrets
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from ..model.loading import CaptureModel
from ..model.mixin import CaptureMixin
from ..model.state import state_of
from .corpus import Corpus, as_texts
from .folder import begin, claim, explaining_a_full_disk, require_same_job
from .identity import commit_of, describe_model, reduce_samples, settings_fingerprint
from .job import Job
from .manifest import NAME, Manifest
from .passes import Passes
from .planning import shard_starts, size_in_bytes
from .processes import Processes
from .reading import Harvest, open_harvest

TOO_LONG = ("truncate", "skip", "error")
# A CPU is fastest while a batch's activations stay in its cache.
CPU_BATCH_TOKENS, OTHER_BATCH_TOKENS = 1024, 16384


def harvest(
    model: Any,
    texts: Any,
    out: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    column: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    max_length: int | None = None,
    too_long: str = "truncate",
    max_new_tokens: int | None = None,
    shard_size: int | str = "500MB",
    batch_tokens: int | None = None,
    progress: bool = True,
    **selection: Any,
) -> Harvest:
    """Capture from every text, into the folder `out`. Called again, it goes on from the shards that are there.

    Under `accelerate launch`, every process makes this call with the same texts, and they share the work.

    Args:
        model: A Transformers model, or its name.
        texts: An iterable of strings or of dicts, a `datasets` dataset, or the path of a file.
        tokenizer: By default, the one under the model's name.
        revision: The model's branch, tag or commit on the Hub.
        column: Where a dict or a table has its text. By default "text".
        format, encoding: Of a file, where its name or its first bytes do not show them.
        max_length: The most tokens of one text. By default, the most that the model takes.
        too_long: "truncate", "skip" or "error". A skipped text keeps its index, with no tokens.
        max_new_tokens: Also generate this many, greedily, and capture from them.
        batch_tokens: The most tokens in one pass, with padding.
        selection: `output_hidden_states`, `capture` and the like; `compile_config` and `disable_compile`.
    """
    folder, size = Path(out), size_in_bytes(shard_size)
    _require_counts(max_length=max_length, max_new_tokens=max_new_tokens, batch_tokens=batch_tokens)
    if too_long not in TOO_LONG:
        raise ValueError(f"too_long takes {', '.join(map(repr, TOO_LONG))}, not {too_long!r}.")
    source = as_texts(texts, column, format, encoding)
    processes = Processes(on_cpu=isinstance(model, torch.nn.Module) and str(getattr(model, "device", "")) == "cpu")
    if isinstance(model, str | os.PathLike):
        device = processes.device or ("cuda" if torch.cuda.is_available() else "cpu")
        model = CaptureModel.from_pretrained(model, revision=revision or "main").to(device)

    with explaining_a_full_disk(folder), ExitStack() as stack:
        stack.enter_context(_ready_to_capture(model))
        commit = commit_of(model, revision)
        tokenizer = _tokenizer_of(model, commit) if tokenizer is None else tokenizer
        passes = Passes(model, selection, max_new_tokens)
        limit = passes.longest_text(tokenizer, max_length)
        processes.on_main(lambda: claim(folder, stack))

        @cache
        def prepared() -> tuple[Corpus, Manifest]:
            _require_shared(folder, folder.is_dir())
            spool = stack.enter_context(tempfile.TemporaryFile(dir=folder, prefix=".", suffix=".partial"))
            corpus = Corpus(source, tokenizer, limit, too_long, spool)
            reading = {"max_length": limit, "too_long": too_long, "blank_lines": getattr(source, "blank_lines", 0)}
            return corpus, _manifest(model, commit, passes, corpus, reading, size)

        processes.together(lambda: prepared() is not None)
        corpus, asked = prepared()
        processes.on_main(lambda: begin(folder, asked, passes.tolerance))
        processes.together(lambda: _require_shared(folder, (folder / NAME).exists()))
        manifest = processes.together(lambda: require_same_job(folder, asked, passes.tolerance))[0]
        for notice in _notices(manifest, asked) if processes.is_main else ():
            warnings.warn(notice, stacklevel=2)
        budget = batch_tokens or (CPU_BATCH_TOKENS if model.device.type == "cpu" else OTHER_BATCH_TOKENS)
        Job(folder, manifest, corpus, passes, processes, budget, progress).run()
    return open_harvest(folder, verify=False)


@contextmanager
def _ready_to_capture(model: Any) -> Iterator[None]:
    """Without dropout. The caller gets the model back as it was."""
    was_stock = not isinstance(model, CaptureMixin)
    CaptureModel.wrap(model)
    state_of(model).keep_installed(model)
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
        if was_stock:
            CaptureModel.unwrap(model)


def _tokenizer_of(model: Any, commit: str | None) -> Any:
    remedy = "Pass one as tokenizer=."
    if not model.name_or_path:
        raise ValueError(f"This model has no name under which to find a tokenizer. {remedy}")
    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, revision=commit or "main")
    except (OSError, ValueError) as error:
        raise ValueError(f"No tokenizer loads from {model.name_or_path!r}. {remedy}") from error


def _manifest(
    model: Any, commit: str | None, passes: Passes, corpus: Corpus, reading: dict[str, Any], size: int
) -> Manifest:
    generation = None
    if passes.new_tokens:
        generation = {"max_new_tokens": passes.new_tokens, "fingerprint": settings_fingerprint(model.generation_config)}
    counts = {"texts": len(corpus), "tokens": corpus.tokens_in(range(len(corpus)))}
    unusual = {"empty_indices": corpus.empty, "too_long_indices": corpus.too_long}
    return Manifest(
        id=secrets.token_hex(8),
        finished=False,
        model=describe_model(model, commit),
        selection=passes.selection,
        reduce_samples=reduce_samples(passes),
        generation=generation,
        input=counts | corpus.fingerprints() | reading | unusual,
        shard_size=size,
        shard_starts=shard_starts(corpus, cache(passes.most_bytes), size, len(passes.selection) + 1, passes.new_tokens),
    )


def _notices(manifest: Manifest, asked: Manifest) -> Iterator[str]:
    given = asked.input
    fate = "are cut to that length" if given["too_long"] == "truncate" else "keep their places with no tokens"
    for indices, what in (
        (given["empty_indices"], "are empty, and keep their places with no tokens"),
        (given["too_long_indices"], f"are too long for the limit of {given['max_length']} tokens, and {fate}"),
    ):
        if indices:
            listed = ", ".join(map(str, indices[:5])) + ", ..." * (len(indices) > 5)
            yield f"{len(indices):,} of {given['texts']:,} texts {what} (index {listed})."
    if given["blank_lines"]:
        yield f"Blank lines are not texts, and take no index. The file has {given['blank_lines']:,}."
    if manifest.shard_size != asked.shard_size:
        yield f"This harvest keeps the shard size that it began with, {manifest.shard_size:,} bytes."


def _require_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} takes a number from 1 up, not {count!r}.")


def _require_shared(folder: Path, is_seen: bool) -> None:
    if not is_seen:
        raise FileNotFoundError(
            f"This process does not see the harvest in {folder}. All machines must share the folder."
        )

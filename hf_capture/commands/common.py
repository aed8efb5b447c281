"""Loading and printing, as every command does them."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from ..model.loading import CaptureModel


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def load_config(name: str) -> Any:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"Cannot load {name!r}. Give a model's name on the Hub, or its folder. {cause}") from error


def load_model(name: str, dtype: str, device: str | None) -> Any:
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if place.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch sees no CUDA device. Use --device cpu.")
    load_config(name)
    progress(f"Loading {name}")
    return CaptureModel.from_pretrained(name, dtype=dtype).to(place)


def require_separate_files(*paths: str | None) -> None:
    given = [Path(path).resolve() for path in paths if path is not None]
    if len(set(given)) < len(given):
        raise ValueError("The trace and the page would be the same file. Give them different names.")


def printable(text: str) -> str:
    """A model's text must not be able to control the terminal."""
    return "".join(one if one.isprintable() or one in "\n\t" else ascii(one)[1:-1] for one in text)

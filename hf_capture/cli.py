"""The `hf-capture` command. Its parser imports no torch, so that `--help` answers at once."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from . import __version__
from .commands import command_named
from .commands.terminal import one_line

_TOKEN_WORDS = ("all", "prompt", "generated", "last_prompt", "last")
_DTYPES = ("float32", "bfloat16", "float16")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hf-capture: error: {one_line(message)}. See `{self.prog} --help`.\n")


def _indices(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes numbers such as 0 5 or 0,5, not {text!r}") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a number from 1 up, not {text!r}")
    return int(text)


def _tokens(text: str) -> str | slice:
    if text in _TOKEN_WORDS:
        return text
    try:
        bounds = [int(part) if part else None for part in text.split(":")]
    except ValueError:
        bounds = []
    if len(bounds) not in (2, 3):
        raise argparse.ArgumentTypeError(f"takes {', '.join(_TOKEN_WORDS)} or START:STOP, not {text!r}")
    return slice(*bounds)


def _add_selection(parser: argparse.ArgumentParser, note: str) -> None:
    group = parser.add_argument_group("what to capture", note)
    layers: dict[str, Any] = {"type": _indices, "metavar": "LAYER"}
    group.add_argument("--attentions", nargs="*", **layers, help="of these layers, or of all")
    group.add_argument("--hidden-states", nargs="*", **layers, help="0 is the embedding output")
    group.add_argument("--router-logits", nargs="*", **layers, help="of a mixture of experts")
    group.add_argument("--capture", action="append", metavar="PATTERN", help="a name that `points` lists; repeatable")
    group.add_argument("--layers", nargs="+", **layers, help="for whatever names no layers of its own")
    group.add_argument("--heads", nargs="+", type=_indices, metavar="HEAD", help="of attentions, queries, keys, values")
    group.add_argument("--tokens", type=_tokens, default="all", help=f"{', '.join(_TOKEN_WORDS)} or START:STOP")


def _add_harvesting(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": _positive, "metavar": "N"}
    parser.add_argument("input", metavar="FILE", help="plain text with a text on each line, JSON Lines, CSV or TSV")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--column", metavar="NAME", help="the one that holds the texts; by default, text")
    parser.add_argument("--format", help="txt, jsonl, csv, tsv or raw-tsv; by default, as the file's name says")
    parser.add_argument("--encoding", help="if it is not UTF-8 or UTF-16")
    parser.add_argument("--max-length", **count, help="the most tokens of a text; by default, the model's limit")
    parser.add_argument("--too-long", choices=("truncate", "skip", "error"), default="truncate")
    parser.add_argument("--max-new-tokens", **count, help="also generate, greedily, and capture from that")
    parser.add_argument("--shard-size", default="500MB", metavar="SIZE", help="by default, 500MB")
    parser.add_argument("--batch-tokens", **count, help="the most tokens in one pass")
    parser.add_argument("--store-dtype", choices=_DTYPES, help="by default, the model's")
    parser.add_argument("--revision", help="the model's branch, tag or commit")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-capture", description="Look inside a Transformers model at compiled speed.")
    parser.add_argument("--version", action="version", version=f"hf_capture {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, of_model: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        if of_model:
            added.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
        return added

    generate = command("generate", "generate text, and capture what the model computes")
    generate.add_argument("prompt", metavar="PROMPT", help="the text to continue, or - to read it from standard input")
    generate.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    generate.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    generate.add_argument("--max-new-tokens", type=_positive, default=32, metavar="N")
    generate.add_argument("--out", metavar="FILE", help="save the trace as a safetensors file")
    generate.add_argument("--html", metavar="FILE", help="write a page for exploring attention")
    _add_selection(generate, "With none of the first four, all attentions.")
    harvest = command("harvest", "capture from every text of a file, into a folder; run it again to resume")
    _add_harvesting(harvest)
    _add_selection(harvest, "Give at least one of the first four.")
    for running in (generate, harvest):
        running.add_argument("--dtype", choices=("auto", *_DTYPES), default="auto")
        running.add_argument("--no-compile", action="store_true", help="decode uncompiled: quicker for a short run")
    command("points", "list what a model can capture")
    show = command("show", "describe a saved trace, or check and describe a harvest", of_model=False)
    show.add_argument("file", metavar="FILE")
    show.add_argument("--html", metavar="FILE", help="write a page for exploring its attention")
    show.add_argument("--row", type=int, default=0, help="the sequence for the page")
    doctor = command("doctor", "check versions, the compiler, equality with stock Transformers, and graph breaks")
    doctor.add_argument("--backend", choices=("inductor", "aot_eager", "eager"), default="inductor")
    for with_device in (generate, harvest, doctor):
        with_device.add_argument("--device", help="by default cuda if there is one, else cpu")
    return parser


def _say(kind: str, message: object) -> None:
    print(f"hf-capture: {kind}: {one_line(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            from .compat.startup import prepare

            prepare()
            return command_named(args.command)(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if args.traceback:
            raise
        _say("error", error if str(error) else type(error).__name__)
        return 1

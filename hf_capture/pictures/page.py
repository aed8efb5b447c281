"""One HTML page with no outside resource, put together from the files in web/."""

import html
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

TALLEST_FRAME = 760


class Page(str):
    """A picture's HTML. In a notebook it shows as the picture."""

    _title = "Picture"
    _height = TALLEST_FRAME

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which opens offline."""
        Path(path).write_text(self, encoding="utf-8")

    def _repr_html_(self) -> str:
        # A sandboxed frame cannot size itself, so the reader gets a handle to drag.
        return (
            f'<div style="height: {self._height}px; resize: vertical; overflow: hidden">'
            f'<iframe title="{html.escape(self._title)}" sandbox="allow-scripts" srcdoc="{html.escape(self)}" '
            'style="width: 100%; height: 100%; border: 0"></iframe></div>'
        )

    def __repr__(self) -> str:
        return f"<page {self._title!r} of {len(self):,} characters>"


def render(title: str, data: dict[str, Any], scripts: Sequence[str], height: int = TALLEST_FRAME) -> Page:
    """`scripts` draw `data`. `height` is the room, in pixels, that they need in a notebook."""
    # With no "<" in it, no token can close the script element.
    encoded = json.dumps({"title": title, **data}, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    code = "".join(map(_read, ("common.js", *scripts)))
    # The data goes in last, so that no token is taken for a placeholder.
    template = _read("page.html").replace("__STYLE__", _read("page.css")).replace("__CODE__", code)
    page = Page(template.replace("__DATA__", encoded))
    page._title, page._height = title, min(height, TALLEST_FRAME)
    return page


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("web", name).read_text(encoding="utf-8")

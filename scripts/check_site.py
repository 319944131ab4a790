"""Fail if a built site has a broken link, anchor or image, or a formula that was not typeset.

Usage: python scripts/check_site.py _docs
"""

import re
import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

# What Pandoc leaves of a formula that it did not recognise, or could not convert.
RAW_TEX = re.compile(r"\$\$|\$[^$\n]*[^$\s]\$(?!\d)|\$\s?\w[_^]|\\[A-Za-z]{2,}|\\[(\[]")
NOT_PROSE = {"code", "math", "pre", "script", "style"}


class Page(HTMLParser):
    """The anchors of one page, the addresses that it links to or loads, and its prose."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors: set[str] = set()
        self.addresses: list[tuple[str, str]] = []
        self.prose: list[str] = []
        self._hidden = 0
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._hidden += tag in NOT_PROSE
        self.anchors |= {value for name, value in attrs if name == "id" and value}
        self.addresses += [(tag, v) for name, v in attrs if name in ("href", "src") and v]

    def handle_endtag(self, tag: str) -> None:
        self._hidden -= tag in NOT_PROSE

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.prose.append(data)


def address_problem(tag: str, address: str, path: Path, pages: dict[Path, Page], site: Path) -> str:
    url = urlsplit(address)
    if url.scheme or url.netloc:
        return "" if tag == "a" or url.scheme == "data" else "needs the network for"
    target = (path.parent / unquote(url.path)).resolve() if url.path else path
    if target.is_dir():
        target /= "index.html"
    if not (target.is_file() and target.is_relative_to(site)):
        return "missing image" if tag == "img" else "broken link"
    if url.fragment and target in pages and unquote(url.fragment) not in pages[target].anchors:
        return "missing anchor"
    return ""


def problems(site: Path) -> Iterator[str]:
    site = site.resolve()
    pages = {path: Page(path) for path in sorted(site.rglob("*.html"))}
    if site / "index.html" not in pages:
        yield "index.html: missing"
    for path, page in pages.items():
        for tag, address in dict.fromkeys(page.addresses):
            if problem := address_problem(tag, address, path, pages, site):
                yield f"{path.relative_to(site)}: {problem} {address}"
        for text in page.prose:
            if found := RAW_TEX.search(text):
                yield f"{path.relative_to(site)}: unrendered formula {text[found.start() :][:60]!r}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)

"""Reads the manual: its fenced blocks, commands, tables and links."""

import re
import shlex
from dataclasses import dataclass

from tools.sandbox import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^( *)(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\2$", re.MULTILINE | re.DOTALL)
_SEPARATORS = ("&", "&&", "||", "|", ";")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def lines(self):
        """As a shell joins them."""
        return self.text.replace("\\\n", " ").splitlines()

    @property
    def commands(self):
        """The words of each. A `console` block has its output too, and anything else has none."""
        prompted = [line[2:] for line in self.lines if line.startswith("$ ")]
        found = []
        for line in {"sh": self.lines, "console": prompted}.get(self.language, ()):
            found.append([])
            for word in shlex.split(line, comments=True):
                if word in _SEPARATORS:
                    found.append([])
                else:
                    found[-1].append(word)
        return [words for words in found if words]


def read(page):
    return (ROOT / page).read_text()


def blocks_of(page):
    text = read(page)
    for found in _FENCED.finditer(text):
        body = re.sub(f"(?m)^{found[1]}", "", found[4])
        yield Block(page, text.count("\n", 0, found.start()) + 1, found[3].strip(), body)


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def find(page, words):
    found = [block for block in BLOCKS if block.page == page and words in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}; name one by words of its own"
    return found[0]


def commands(*programs):
    """With the block that each is in."""
    return [(block, words) for block in BLOCKS for words in block.commands if words[0] in programs]


def prose(page):
    return _FENCED.sub("", read(page))


def rows(text, header):
    """The cells of each row, in the tables whose first column has this header."""
    for table in re.findall(rf"^\| {header} \|.*\n\|-.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        for row in table.splitlines():
            yield [cell.strip() for cell in row.split("|")[1:-1]]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)

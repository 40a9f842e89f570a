"""Splits a shell script into its commands, and follows its assignments. Nothing is ever run."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from . import expansion
from .expansion import ITEM, unknown
from .findings import Stop

_LONGEST_WORD = 100_000
_MOST_TEXT = 20_000_000
_DEEPEST = 20

_BLANKS = re.compile(r"(?:[^\S\n]|\\\n)*(?:#[^\n]*)?")
_HERE_DOCUMENT = re.compile(r"<<(?!<)-?[^\S\n]*['\"\\]?([\w.-]+)['\"]?")
_REDIRECTION = re.compile(r"[0-9]*(?:&>>?|>>|[<>]&|<<<|>\||[<>])(?!\()[^\S\n]*")
_SEPARATOR = re.compile(r"[;&|\n()]|[<>]\(")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
_BARE = re.compile(r"[^\s;&|()<>'\"\\$`]+")
_IN_QUOTES = re.compile(r'[^"\\$`]+')
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!]")
_DECLARING = ("export", "declare", "typeset", "local", "readonly")
_OPENING = ("if", "for", "while", "until", "case", "select", "{")
_CLOSING = ("fi", "done", "esac", "}")
_JOINING = ("then", "else", "elif", "do", "!")


class Command(NamedTuple):
    line: int
    words: list[str]
    #: The variables that the command would inherit.
    exported: dict[str, str]
    #: It is in a branch, a loop or a function, so it may run once, often or never.
    conditional: bool


class Shell:
    """Walks `text` as a shell would that started with the variables `inherited`."""

    def __init__(self, text: str, inherited: Mapping[str, str], depth: int = 0) -> None:
        self._text = text
        self._at = 0
        self._counted = (0, 1)
        self._values = dict(inherited)
        self._exported = set(inherited)
        self._depth = depth
        self._blocks = 0
        self._produced = 0

    def commands(self, wanted: re.Pattern[str]) -> Iterator[Command]:
        """The commands that have a word in which `wanted` is found."""
        documents: list[str] = []
        while self._at < len(self._text):
            self._take(_BLANKS)
            line = self._line()
            assignments, words = self._read_command(documents)
            if not words or words[0] in _DECLARING:
                self._assign(assignments, words)
            elif words[0] == "unset":
                for name in words[1:]:
                    self._values.pop(name, None)
            elif words[0] in ("for", "select") and len(words) > 1:
                self._values[words[1]] = unknown(f"${words[1]}")
            elif any(wanted.search(word) for word in words):
                exported = {name: self._values[name] for name in self._exported if name in self._values}
                yield Command(line, words, exported | assignments, self._blocks > 0)
            if (separator := self._take(_SEPARATOR)) and separator[0] == "\n":
                self._skip_documents(documents)

    def _read_command(self, documents: list[str]) -> tuple[dict[str, str], list[str]]:
        assignments: dict[str, str] = {}
        words: list[str] = []
        while True:
            self._take(_BLANKS)
            if document := self._take(_HERE_DOCUMENT):
                documents.append(document[1])
            elif self._take(_REDIRECTION):
                self._word()
            elif self._at >= len(self._text) or _SEPARATOR.match(self._text, self._at):
                return assignments, words
            elif (not words or words[0] in _DECLARING) and (assignment := self._take(_ASSIGNMENT)):
                name, value = assignment[1], self._assigned_value()
                assignments[name] = self._values.get(name, "") + value if assignment[2] else value
            else:
                words += self._word()
                if len(words) == 1 and words[0] in (*_OPENING, *_CLOSING, *_JOINING):
                    self._blocks = max(0, self._blocks + (words[0] in _OPENING) - (words[0] in _CLOSING))
                    words = words if words[0] in ("for", "select") else []
                elif words[:1] == ["function"] and words[-1] == "{":
                    self._blocks, words = self._blocks + 1, []

    def _assigned_value(self) -> str:
        if not self._text.startswith("(", self._at):
            return "".join(self._word(split=False))
        self._at += 1
        items: list[str] = []
        while self._take(_BLANKS) and self._at < len(self._text):
            if separator := self._take(_SEPARATOR) or self._take(_REDIRECTION):
                if separator[0] == ")":
                    break
            else:
                items += self._word()
        # `+=` joins values as they are, so an array ends with a separator.
        return ITEM.join(items) + ITEM

    def _assign(self, assignments: dict[str, str], words: list[str]) -> None:
        for name, value in assignments.items():
            # Which branch is taken is not known, so neither is a value that a branch changes.
            changed = self._blocks and self._values.get(name, value) != value
            self._values[name] = unknown(f"${name}") if changed else value
        if words[:1] == ["export"] or "-x" in words:
            self._exported.update(assignments, words[1:])

    def _word(self, split: bool = True) -> list[str]:
        """The next word after expansion, which may be several words or none."""
        text = self._text
        word = ""
        quoted = False
        while self._at < len(text):
            character = text[self._at]
            if bare := self._take(_BARE):
                word += bare[0]
            elif character == "\\":
                word += text[self._at + 1 : self._at + 2].replace("\n", "")
                self._at += 2
            elif character == "'":
                word, quoted = word + self._through("'"), True
            elif character == '"':
                word, quoted = word + self._double_quoted(), True
            elif character in "$`":
                value = self._substitution()
                word += re.sub(r"\s+", ITEM, value) if split else value
            else:
                break
            self._check_size(word)
        self._produced += len(word)
        if not split or (quoted and not word):
            return [word]
        return [part for part in word.split(ITEM) if part]

    def _double_quoted(self) -> str:
        text, start = self._text, self._at
        self._at += 1
        word = ""
        while self._at < len(text):
            character = text[self._at]
            if plain := self._take(_IN_QUOTES):
                word += plain[0]
            elif character == '"':
                self._at += 1
                return word
            elif character == "\\":
                escaped = text[self._at + 1 : self._at + 2]
                word += "" if escaped == "\n" else escaped if escaped in '"\\$`' else "\\" + escaped
                self._at += 2
            else:
                word += self._substitution()
            self._check_size(word)
        raise self._unclosed('"', start)

    def _substitution(self) -> str:
        text = self._text
        if text[self._at] == "`":
            return expansion.output(self._through("`"), self._values)
        self._at += 1
        if text.startswith("((", self._at):
            return expansion.arithmetic(self._expand(self._bracketed("(", ")")[1:-1]), self._values)
        if text.startswith("(", self._at):
            return expansion.output(self._bracketed("(", ")"), self._values)
        if text.startswith("{", self._at):
            return expansion.parameter(self._bracketed("{", "}"), self._values, self._expand)
        name = self._take(_NAME)
        return expansion.parameter(name[0], self._values, self._expand) if name else "$"

    def _expand(self, text: str) -> str:
        """`text` as if it stood in double quotes."""
        if self._depth > _DEEPEST:
            return unknown(text)
        bare = text.replace('"', "").strip("'").rstrip("\\")
        return Shell(f'"{bare}"', self._values, self._depth + 1)._double_quoted()

    def _through(self, quote: str) -> str:
        start = self._at
        end = self._text.find(quote, start + 1)
        if end < 0:
            raise self._unclosed(quote, start)
        self._at = end + 1
        return self._text[start + 1 : end]

    def _bracketed(self, opening: str, closing: str) -> str:
        start, depth = self._at, 0
        for mark in re.compile(rf"""\\.|'[^'\n]*'|[\{opening}\{closing}]""").finditer(self._text, start):
            depth += (mark[0] == opening) - (mark[0] == closing)
            if depth == 0:
                self._at = mark.end()
                return self._text[start + 1 : mark.start()]
        raise self._unclosed(opening, start)

    def _skip_documents(self, documents: list[str]) -> None:
        while documents:
            end = re.compile(rf"^[ \t]*{re.escape(documents.pop(0))} *$", re.MULTILINE).search(self._text, self._at)
            self._at = end.end() if end else len(self._text)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._at)
        if match:
            self._at = match.end()
        return match

    def _line(self) -> int:
        at, line = self._counted
        self._counted = self._at, line + self._text.count("\n", at, self._at)
        return self._counted[1]

    def _check_size(self, word: str) -> None:
        if len(word) > _LONGEST_WORD or self._produced > _MOST_TEXT:
            raise Stop("unknown", "The script expands to too much text to follow.", line=self._line())

    def _unclosed(self, mark: str, start: int) -> Stop:
        line = self._text.count("\n", 0, start) + 1
        return Stop("error", f"This {mark} is never closed.", "Close it.", None if self._depth else line)

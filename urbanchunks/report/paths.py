"""Reduces the paths and URLs in a report to file names, because the page is for sharing."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

_SEPARATOR = re.compile(r"[/\\]")
# The start of a word. `root` matches if it is an absolute path or a URL.
_WORD_START = re.compile(r"""(?<![^\s'"`(=,])(?P<root>\w+://|[A-Za-z]:[/\\]|~?[/\\]+)?(?=\S)""")
_PATH_KEYS = ("sources", "store", "made_from", "truth")
_TEXT_KEYS = ("notes", "ingest_notes", "corrections")


def remove_directories(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run or a comparison in which each path, also within notes, is only its name."""
    directories = {
        path[: separator.start()]
        for key in _PATH_KEYS
        for path in _to_list(document.get(key))
        for separator in _SEPARATOR.finditer(path)
    }

    def shorten_value(key: str, value: Any) -> object:
        if key == "accuracy" and isinstance(value, dict):
            return remove_directories(value)
        if not value or key not in (*_PATH_KEYS, *_TEXT_KEYS):
            return value
        texts = [_shorten_paths(text, directories) for text in _to_list(value)]
        return texts if isinstance(value, list) else texts[0]

    return {key: shorten_value(key, value) for key, value in document.items()}


def _to_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _shorten_paths(text: str, known_directories: Collection[str]) -> str:
    parts, position = [], 0
    for match in _WORD_START.finditer(text):
        if match.start() >= position:
            parts.append(text[position : match.start()])
            position = _find_name_start(text, match, known_directories)
    return "".join(parts) + text[position:]


def _find_name_start(text: str, start: re.Match[str], known_directories: Collection[str]) -> int:
    """Return the index after the last directory of any path at `start`.

    A relative directory, or one with a space in its name, could be prose, so it must exist.
    """
    name_start, is_path = start.end(), bool(start["root"])
    for separator in _SEPARATOR.finditer(text, name_start):
        directory = text[start.start() : separator.start()]
        is_one_word = is_path and not re.search(r"\s", text[name_start : separator.start()])
        if not (is_one_word or directory in known_directories or os.path.isdir(directory)):  # noqa: PTH112
            break
        name_start, is_path = separator.end(), True
    return name_start

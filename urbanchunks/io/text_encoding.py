"""Opens text that does not declare its encoding."""

import codecs
import io

UTF_8 = "utf-8"
MAX_LINE_CHARACTERS = 16 << 20
# Single-byte code pages cannot be told apart by a few accents, so Excel's is the only candidate.
_CANDIDATE_ENCODINGS = (UTF_8, "utf-16", "utf-32", "cp1252")


def detect_encoding(data: bytes) -> str:
    """Return the codec for text that starts with `data`."""
    if data.isascii() or data.startswith(codecs.BOM_UTF8):  # importing chardet takes 70 ms
        return UTF_8
    import chardet

    result = chardet.detect(
        data, max_bytes=len(data), include_encodings=_CANDIDATE_ENCODINGS, compat_names=False
    )
    return result["encoding"] or UTF_8


class DecodedText:
    """A text stream in `encoding`, or in the one that its first non-ASCII bytes show."""

    def __init__(self, buffer: io.BufferedReader, encoding: str | None) -> None:
        # All candidates agree on ASCII, so until it ends Latin-1 passes the bytes through.
        self._is_deferred = not encoding and buffer.peek().isascii()
        self.codec = None if self._is_deferred else encoding or detect_encoding(buffer.peek())
        codec = "utf-8-sig" if self.codec == UTF_8 else self.codec or "latin-1"
        self._stream = io.TextIOWrapper(buffer, codec, newline="")

    def read_lines(self, min_size: int = 0) -> str:
        """Return `min_size` characters, and then the rest of a line."""
        text, line = self._stream.read(min_size), self._stream.readline(MAX_LINE_CHARACTERS)
        if len(line) == MAX_LINE_CHARACTERS:
            raise OSError(f"it has a line of over {MAX_LINE_CHARACTERS:,} characters.")
        text += line
        if not self._is_deferred or text.isascii():
            return text
        data = text.encode("latin-1")
        self.codec = self.codec or detect_encoding(data)
        return data.decode(self.codec)

"""Removes passwords and tokens in URLs from the text that is printed or saved."""

import re
from typing import Any

# Matches `user:password@`, where the password may be unescaped, or `token@` in an HTTP URL.
_PASSWORD = re.compile(
    r"(?<=://)[^\s/:\"\[]*:(?!\d+/)[^\s@\"]*(@[^\s/\"]*)?@|((?<=http://)|(?<=https://))[^\s/?\"]*@"
)
_QUERY = re.compile(r"((\w+)://[^\s?\"]*\?)([^\s#\"]*[^\s#\"'.,:;)])")


def redact(text: str) -> str:
    """Return `text` with the user, the password and the query's values hidden in every URL.

    >>> redact("Cannot read https://ann:pw@example.org/a.tif?sig=a/b.")
    'Cannot read https://***@example.org/a.tif?sig=***.'
    """

    def redact_query(match: re.Match[str]) -> str:
        head, scheme, query = match.groups()
        if not scheme.lower().startswith("http") and "=" not in query:
            return match[0]  # a glob
        names = (re.match(r"([\w.-]+=(?=[^=]))?", field) for field in query.split("&"))
        return head + "&".join(f"{name[0]}***" for name in names if name)

    if "://" not in text:  # the patterns are slow on the thousands of paths of an ingest
        return text
    return _QUERY.sub(redact_query, _PASSWORD.sub("***@", text))


def redact_all(value: Any) -> Any:
    """Return the JSON `value` with every string redacted, except feature names."""
    if isinstance(value, dict):
        return {key: item if key == "features" else redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) and "://" in value else value

"""Conversion between internal URLs, HTTP request URLs and GDAL paths.

An HTTP query often holds a token that every file of a store needs. Internal URLs end the query with
`#`, so that a path can be appended to any location: `https://host/a.zarr?token=x#/.zattrs`.
"""

import re
from collections.abc import Mapping

_HTTP_URL_PATTERN = re.compile(
    r"(?is)(?P<path>https?://[^?#]*?)/*(?P<query>\?[^#]*)(#(?P<more>/.*)|#.*)?"
)
_GDAL_HANDLERS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "adls"}


def is_http_url(location: str) -> bool:
    """Return whether `location` is an HTTP or HTTPS URL."""
    return location.lower().startswith(("http://", "https://"))


def is_s3_url(location: str) -> bool:
    """Return whether `location` is an S3 URL."""
    return location.startswith(("s3://", "s3a://"))


def _split_query(url: str) -> tuple[str, str]:
    match = _HTTP_URL_PATTERN.fullmatch(url)
    return (match["path"] + (match["more"] or ""), match["query"]) if match else (url, "")


def to_joinable_url(url: str) -> str:
    """Return `url` in the internal form, to which "/" and a path can be appended."""
    path, query = _split_query(url)
    return path.rstrip("/") + (query and f"{query}#")


def to_request_url(url: str) -> str:
    """Convert an internal `url` to its request form, with any appended path before the query."""
    return "".join(_split_query(url))


def strip_query(location: str) -> str:
    """Return `location` without its query. Only HTTP URLs are changed."""
    return _split_query(location)[0]


def replace_name(url: str, name: str) -> str:
    """Return the internal URL of the sibling `name` of `url`, with the same query."""
    path, query = _split_query(url)
    return to_joinable_url(f"{path.rpartition('/')[0]}/{name}{query}")


def is_html(file_info: Mapping[str, object]) -> bool:
    """Return whether a response may be an index page or an error page instead of the file."""
    return file_info.get("mimetype") == "text/html"


def to_vsi_path(location: str) -> str:
    """Return `location` as a path in one of GDAL's virtual file systems, if it is a URL."""
    scheme, is_url, rest = location.partition("://")
    if handler := _GDAL_HANDLERS.get(scheme):
        return f"/vsi{handler}/{rest}"
    return f"/vsicurl/{to_request_url(location)}" if is_url else location

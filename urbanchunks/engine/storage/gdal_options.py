"""The GDAL configuration for remote files. rasterio and pyogrio each have their own GDAL."""

import os
from urllib.parse import urlsplit

from urbanchunks.engine.storage import remote, urls
from urbanchunks.engine.storage.url_filesystems import get_s3_connection

_NO_RESPONSE_STATUS = 0


def get_remote_options(url: str) -> dict[str, str]:
    """Return the options that select our retry policy and s3fs's endpoint, unless they are set."""
    options = {
        "GDAL_HTTP_MAX_RETRY": str(remote.RETRY_COUNT),
        "GDAL_HTTP_RETRY_DELAY": str(remote.FIRST_RETRY_DELAY_S),
        "GDAL_HTTP_RETRY_CODES": ",".join(
            map(str, (_NO_RESPONSE_STATUS, *remote.RETRIED_STATUSES))
        ),
        "GDAL_HTTP_CONNECTTIMEOUT": str(remote.STALL_TIMEOUT_S),
        "GDAL_HTTP_LOW_SPEED_TIME": str(remote.STALL_TIMEOUT_S),
        "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    }
    if urls.is_s3_url(url):
        options |= _get_s3_options(url)
    return {name: value for name, value in options.items() if name not in os.environ}


def _get_s3_options(url: str) -> dict[str, str]:
    endpoint_url, is_anonymous = get_s3_connection(url)
    options = {"AWS_NO_SIGN_REQUEST": "YES"} if is_anonymous else {}
    if endpoint_url:
        endpoint = urlsplit(endpoint_url)
        options |= {
            "AWS_S3_ENDPOINT": endpoint.netloc,
            "AWS_HTTPS": "YES" if endpoint.scheme == "https" else "NO",
            "AWS_VIRTUAL_HOSTING": "FALSE",
        }
    return options

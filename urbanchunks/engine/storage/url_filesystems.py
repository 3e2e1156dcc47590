"""Selects and configures the fsspec filesystem of a URL."""

import os
from urllib.parse import urlsplit

import fsspec

from urbanchunks.engine.storage import remote, urls
from urbanchunks.errors import UserError


def open_url_filesystem(url: str) -> fsspec.AbstractFileSystem:
    """Return the filesystem that serves `url`."""
    if urls.is_http_url(url):
        from urbanchunks.engine.storage.http import WebFileSystem

        return WebFileSystem()
    try:
        return fsspec.url_to_fs(url, **get_storage_options(url))[0]
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from error


def get_storage_options(url: str) -> dict[str, object]:
    """Return fsspec's options for `url`. The user's own S3 retry settings take precedence."""
    # Other processes write to the same directories, so a cached listing would be stale.
    options: dict[str, object] = {"use_listings_cache": False}
    if urls.is_s3_url(url) and "AWS_MAX_ATTEMPTS" not in os.environ:
        user_config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"max_attempts": remote.RETRY_COUNT}} | user_config
    return options


def get_s3_connection(url: str) -> tuple[str | None, bool]:
    """Return s3fs's endpoint URL, or None for AWS's own, and whether it is anonymous."""
    s3_filesystem = open_url_filesystem(url)
    endpoint_url = s3_filesystem.s3.meta.endpoint_url
    is_aws = urlsplit(endpoint_url).netloc.endswith(".amazonaws.com")
    return None if is_aws else endpoint_url, s3_filesystem.anon

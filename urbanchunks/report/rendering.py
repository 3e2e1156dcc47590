"""Renders the report's templates. All values are escaped, and only the page's scripts may run."""

import base64
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2

from urbanchunks.formatting import (
    format_names,
    format_number,
    format_percent,
    format_size,
    select_area_format,
)

_TEMPLATES = files(__package__) / "templates"


@dataclass(frozen=True)
class MapAssets:
    """Leaflet and `map.js`, for inlining into a page."""

    script: str
    style: str

    @classmethod
    def load(cls) -> MapAssets:
        """Read the assets from their packages."""
        leaflet = files("xstatic.pkg.leaflet") / "data"
        scripts = (
            file.read_text("utf-8") for file in (leaflet / "leaflet.js", _TEMPLATES / "map.js")
        )
        return cls("\n".join(scripts), (leaflet / "leaflet.css").read_text("utf-8"))


def _hash_script(script: str) -> str:
    """Return the hash by which the content security policy allows `script`."""
    return "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


class _TemplateBytecodeCache(jinja2.FileSystemBytecodeCache):
    """A per-user temporary cache, since compiling templates takes a tenth of a small job."""

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)


def render_page(
    path: Path, template_name: str, *, report_title: str | None = None, **context: object
) -> None:
    """Write `template_name` to `path`. `report_title` replaces the template's own title."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with suppress(OSError, RuntimeError):  # there is no private temporary directory
        environment.bytecode_cache = _TemplateBytecodeCache()
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "size": format_size,
        "names": format_names,
        "number": format_number,
        "area_format": select_area_format,
        "percent": format_percent,
        "script_hash": _hash_script,
        "coordinate": "{:.10g}".format,
        "count_text": "{:,.0f}".format,
    }
    page = environment.get_template(template_name).render(
        context,
        report_title=report_title,
        table_script=(_TEMPLATES / "tables.js").read_text("utf-8"),
    )
    path.write_text(page, encoding="utf-8", errors="replace")  # a file's name may be any bytes

"""The resource options of a run, and the memory limits of the machine."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from dask.utils import parse_bytes

from urbanchunks.errors import UserError
from urbanchunks.messages import Option, OptionSyntax
from urbanchunks.options.base import option_class
from urbanchunks.options.resources import ResourceOptions

_MAX_DEFAULT_BUDGET_BYTES = 8 * 10**9  # a larger budget is no faster
# The fraction of available memory. The rest is left for the page cache and other programs.
_DEFAULT_BUDGET_FRACTION = 0.75
# The cgroup mount point and limit files, by controller. The controller name is empty in cgroup v2.
_CGROUP_LIMIT_FILES = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high")),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",)),
}


@option_class
class Resources(ResourceOptions):
    """The resource options of a run."""

    option_syntax: OptionSyntax = "keyword"  # how notes name options; the CLI sets "flag"

    def compute_budget_bytes(self) -> int:
        """Return the memory budget in bytes."""
        if self.memory is None:
            available_bytes = min([psutil.virtual_memory().available, *iter_cgroup_limits()])
            return min(_MAX_DEFAULT_BUDGET_BYTES, int(_DEFAULT_BUDGET_FRACTION * available_bytes))
        try:
            return parse_bytes(self.memory)
        except ValueError, OverflowError:
            raise UserError(
                t"{Option('memory')} needs a size such as 8GB, not {self.memory!r}."
            ) from None


def iter_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's cgroups and their ancestors.

    SLURM and systemd set limits on intermediate cgroups. A container's cgroup appears as the root.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_LIMIT_FILES.keys() & controllers.split(","):
            mount, names = _CGROUP_LIMIT_FILES[controller]
            cgroup_path = Path(group.lstrip("/"))
            for path in (
                root / mount / directory / name
                for directory in (cgroup_path, *cgroup_path.parents)
                for name in names
            ):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int(path.read_text())

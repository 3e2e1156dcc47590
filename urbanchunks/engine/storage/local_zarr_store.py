"""zarr stores on disk. They have their own module because zarr is slow to import."""

from typing import Any, override

from zarr.abc.buffer import Buffer
from zarr.storage import LocalStore

from urbanchunks.engine.storage.read_counter import record_read


class CountingLocalStore(LocalStore):
    """Records the bytes that it reads."""

    @override
    async def get(self, key: str, *arguments: Any, **options: Any) -> Buffer | None:
        return record_read(str(self.root), await super().get(key, *arguments, **options))

    @override
    def get_sync(self, key: str, **options: Any) -> Buffer | None:
        return record_read(str(self.root), super().get_sync(key, **options))

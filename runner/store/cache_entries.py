"""The entries that `data.cache` has made: their sizes, and the removal of those not in use."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from runner.common.files.atomic import cache_folder, size_of
from runner.common.files.locks import is_in_use
from runner.errors import StoreError

_NAME = re.compile(r"((.+)-[0-9a-f]{32})(\.partial)?")


@dataclass
class CacheEntry:
    path: Path
    kind: str
    size: int
    lock: FileLock
    """Held by the process that prepares it."""

    def in_use(self) -> bool:
        if self.path.suffix == ".partial":
            return is_in_use(Path(self.lock.lock_file))
        return any(map(is_in_use, self.path.glob("*.npy")))

    def remove_unless_used(self) -> bool:
        try:
            with self.lock.acquire(timeout=0):
                if any(map(is_in_use, self.path.glob("*.npy"))):
                    return False
                (self.path / "index.json").unlink(missing_ok=True)  # No run takes it up now.
                shutil.rmtree(self.path)
        except Timeout:
            return False
        except FileNotFoundError:
            pass  # Another prune was quicker.
        except OSError as error:
            raise StoreError(f"Can't remove {self.path}: {error.strerror}.") from None
        return True


def cache_entries() -> list[CacheEntry]:
    """Largest first. Anything else that lies in the folder is not ours."""
    found = [
        CacheEntry(path, name[2], size_of(path), FileLock(path.with_name(f"{name[1]}.lock")))
        for path in (cache_folder() / "prepared").glob("*")
        if (name := _NAME.fullmatch(path.name)) and path.is_dir() and not path.is_symlink()
    ]
    return sorted(found, key=lambda entry: -entry.size)

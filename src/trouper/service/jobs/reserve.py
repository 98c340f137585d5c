"""Disk space that is set aside for the job store, so that jobs can still be ended and deleted on a full disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_MOST_BYTES, _PIECE_BYTES = 16 * 2**20, 2**18


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path

    def refill(self) -> bool:
        """Says whether the disk has room for more than the reserve."""
        usage = shutil.disk_usage(self._path.parent)
        lacking = min(_MOST_BYTES, usage.total // 16) - self._size()
        if usage.free < max(0, lacking) + 4 * _PIECE_BYTES:
            return False
        if lacking > 0:
            with self._path.open("ab") as file:
                file.write(os.urandom(lacking))  # Some file systems would store zeros in no space.
        return True

    def release_piece(self) -> bool:
        """Says whether there was any left. It goes by pieces, since whatever filled the disk may take each at once."""
        if not (size := self._size()):
            return False
        os.truncate(self._path, max(0, size - _PIECE_BYTES))
        return True

    def _size(self) -> int:
        with suppress(FileNotFoundError):
            return self._path.stat().st_size
        return 0

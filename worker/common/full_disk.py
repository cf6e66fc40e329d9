"""Conversion of "[Errno 28]" into a message that names the full disk."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from p2p.errors import get_primary_error
from worker.common.errors import ClusterError
from worker.common.paths import get_cache_dir

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_MIN_FREE_BYTES = 1 << 20


def _is_full(directory: Path) -> bool:
    """Return whether the file system that holds, or would hold, `directory` is out of blocks or inodes."""
    for ancestor in (directory, *directory.parents):
        with contextlib.suppress(OSError):
            stat = os.statvfs(ancestor)
            return stat.f_bavail * stat.f_frsize < _MIN_FREE_BYTES or (stat.f_files > 0 and stat.f_favail == 0)
    return False


def describe_full_disk(error: OSError, data_dir: Path | None = None) -> str:
    """Return a message for ENOSPC or EDQUOT. A failed `write` has no file name, so known directories are checked."""
    directories = {
        "--data-dir": data_dir,
        "LOCALAI_CACHE_DIR": get_cache_dir(),
        "TMPDIR": Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"),
    }
    configured = {setting: path for setting, path in directories.items() if path}
    if error.filename:
        file = Path(os.fsdecode(error.filename)).absolute()
        settings = [setting for setting, path in configured.items() if file.is_relative_to(path)][:1]
        target = str(file)
    else:
        settings = [setting for setting, path in configured.items() if _is_full(path)]
        target = " or ".join(str(configured[setting]) for setting in settings) or "a file or standard output"
    alternative = f", or set {' and '.join(settings)} to a directory on another disk" if settings else ""
    return f"Cannot write to {target}: {error.strerror}. Free some space there{alternative}."


@contextlib.contextmanager
def explain_full_disk(data_dir: Path | None = None) -> Iterator[None]:
    """Raise a ClusterError in place of ENOSPC or EDQUOT."""
    try:
        yield
    except Exception as raised:
        if isinstance(error := get_primary_error(raised), OSError) and error.errno in DISK_FULL_ERRNOS:
            raise ClusterError(describe_full_disk(error, data_dir)) from None
        raise

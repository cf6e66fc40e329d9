"""A fake network share. Mounting it requires root."""

import contextlib
import os
import subprocess


class FakeNetworkShare:
    """A read-only overlay mount. As with NFS or SMB, its files get a new device number after each mount."""

    def __init__(self, directory):
        self.export, self.mount_point, self._empty = (directory / name for name in ("export", "mount", "empty"))
        for path in (self.export, self.mount_point, self._empty):
            path.mkdir()

    def mount(self):
        options = f"lowerdir={self.export}:{self._empty}"
        subprocess.run(["mount", "-t", "overlay", "-o", options, "share", self.mount_point], check=True)

    def unmount(self):
        subprocess.run(["umount", "--lazy", self.mount_point], check=True)


@contextlib.contextmanager
def open_share(directory):
    """Yield a share that is not mounted yet, and unmount it afterwards."""
    share = FakeNetworkShare(directory)
    try:
        yield share
    finally:
        if os.path.ismount(share.mount_point):
            share.unmount()

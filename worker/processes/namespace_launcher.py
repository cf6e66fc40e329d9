"""Launcher for a private network namespace: `python -I -S namespace_launcher.py CHANNEL_FD PORT COMMAND...`.

It sends an unconnected TCP socket of that namespace over the Unix socket CHANNEL_FD. That socket is the only way to
reach the program's PORT. It exits with status 1 if a system call fails.

It delays the start of every RPC server, so it avoids `socket` and `signal`, which are slow to import.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import struct
import sys

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")


def _enter_namespace() -> None:
    try:
        os.unshare(os.CLONE_NEWNET)
    except PermissionError:
        user_id, group_id = os.geteuid(), os.getegid()
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
        # The IDs map to themselves. Supplementary groups stay in force, and those give access to a GPU's device files.
        settings = {"setgroups": "deny", "uid_map": f"{user_id} {user_id} 1", "gid_map": f"{group_id} {group_id} 1"}
        for name, value in settings.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(value)


def _send_client_socket(channel_fd: int, port: int) -> None:
    client = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
    fcntl.ioctl(client.fileno(), _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _IFF_UP))
    client.bind(("127.0.0.1", port ^ 1))  # the kernel could choose `port`, and connect the socket to itself
    channel = _socket.socket(fileno=channel_fd)
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", client.fileno()))])
    channel.close()
    client.close()


def main(channel_fd: str, port: str, *command: str) -> None:
    try:
        _enter_namespace()
        _send_client_socket(int(channel_fd), int(port))
    except OSError as error:
        sys.exit(f"failed to create a network namespace: {error}")
    for signal_number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and `exec` would keep that
        _signal.signal(signal_number, _signal.SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What a checkpoint folder needs of the file system: durability, one-step exchange, and who may read."""

import ctypes
import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ACLS = ("system.posix_acl_access", "system.nfs4_acl")
_DEFAULT_ACL = "system.posix_acl_default"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_CANNOT_CHANGE_OWNER = (errno.EPERM, errno.EINVAL, errno.ENOTSUP)


@contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Like `suppress`, for the `OSError`s with these numbers."""
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a directory's names, would survive a power cut."""
    # Some file systems cannot sync a directory, and a parent may be closed to reading.
    excused = (errno.EINVAL, errno.EACCES) if path.is_dir() else ()
    with ignoring(*excused):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_directories(path: Path) -> None:
    """Make a directory and its parents, durably."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def exchange(first: Path, second: Path) -> None:
    """Make two directories change places in one step. Raises `OSError` where that cannot be, as on NFS and Lustre."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def copy_directory_access(source: Path, target: Path) -> None:
    """Let exactly the same people into `target` as into `source`. Raises `OSError` if that is not ours to grant."""
    status = source.stat()
    os.chown(target, status.st_uid, status.st_gid)
    for name in (_DEFAULT_ACL, *_ACLS):
        _copy_attribute(source, target, name)
    set_mode(target, status.st_mode)


def take_over_access(file: Path, predecessor: Path | None, folder: Path) -> None:
    """Give a new file the mode, owner, group and ACL of the file that it will replace in `folder`.

    The folder's own word comes first, where it has one: its group if it is setgid, and its default ACL. A file that
    would be ours goes to the folder's owner, as far as we may give it away.
    """
    home = folder.stat()
    old = (predecessor or file).stat()
    mode = stat.S_IMODE(old.st_mode)
    group = home.st_gid if home.st_mode & stat.S_ISGID else old.st_gid
    owner = home.st_uid if old.st_uid == os.geteuid() else old.st_uid
    if predecessor and _attribute(folder, _DEFAULT_ACL) is None:
        for name in _ACLS:
            _copy_attribute(predecessor, file, name)
    with ignoring(*_CANNOT_CHANGE_OWNER):
        os.chown(file, -1, group)
    if file.stat().st_gid != group:  # Another group gets no more than everyone does.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    set_mode(file, mode)
    with ignoring(*_CANNOT_CHANGE_OWNER):
        os.chown(file, owner, -1)


def set_mode(file: Path, mode: int) -> None:
    """Only if it differs, since a file system with one mode for all its files may refuse even that one."""
    if stat.S_IMODE(file.stat().st_mode) != stat.S_IMODE(mode):
        file.chmod(stat.S_IMODE(mode))


def _attribute(path: Path, name: str) -> bytes | None:
    with ignoring(errno.ENODATA, errno.ENOTSUP):
        return os.getxattr(path, name)
    return None


def _copy_attribute(source: Path, target: Path, name: str) -> None:
    value = _attribute(source, name)
    if value == _attribute(target, name):
        return
    if value is None:
        os.removexattr(target, name)
    else:
        os.setxattr(target, name, value)

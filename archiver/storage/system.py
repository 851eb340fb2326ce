"""System calls that Python lacks. Each is a fast path: without it, archiver is only slower."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

_SYNC_FILE_RANGE_WRITE = 2
_FALLOC_FL_KEEP_SIZE = 1
_MADV_HUGEPAGE = 14
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_HUGE_PAGE_BYTES = 2 << 20
_ALIGNED_FROM_BYTES = 256 << 10
_SLOW_DISTANCES = range(1, 32)
_BLOCK_BYTES = 512 << 10
_WINDOWS_OPEN_FILES = 8192


def _bind(name: str, result: Any, *arguments: Any, linux_only: bool = True) -> Any:
    if os.name != "posix" or sys.maxsize < 2**32 or (linux_only and sys.platform != "linux"):
        return None
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is not None:
        function.restype, function.argtypes = result, arguments
    return function


_sync_file_range = _bind("sync_file_range", c_int, c_int, c_int64, c_int64, c_uint)
_fallocate = _bind("fallocate", c_int, c_int, c_int, c_int64, c_int64)
_madvise = _bind("madvise", c_int, c_void_p, c_size_t, c_int)
_renameat2 = _bind("renameat2", c_int, c_int, c_char_p, c_int, c_char_p, c_uint)
_mmap = _bind("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64, linux_only=False)
_munmap = _bind("munmap", c_int, c_void_p, c_size_t, linux_only=False)


class _Span(ctypes.Array):  # type: ignore[type-arg]
    """A ctypes array of huge length, sliced to size. Creating a type for each size is slow."""

    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize >> 1
    owner: object


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """Return a writable view of memory. The view keeps `owner`, the memory's owner, alive."""
    span = _Span.from_address(address)
    span.owner = owner
    return memoryview(span).cast("B")[:size]


def new_buffer(size: int) -> memoryview:
    """Return memory to read into or to write from. What it holds is undefined.

    The allocator puts a large block 16 bytes past the start of a page. On AMD's processors, the
    kernel copies a file to such an address four times slower than to an aligned one.
    """
    if size < _ALIGNED_FROM_BYTES:
        return memoryview(bytearray(size))
    # NumPy does not clear its memory first. A copy of an archive must not import it, though.
    empty, room = getattr(sys.modules.get("numpy"), "empty", None), size + mmap.PAGESIZE
    memory = memoryview(empty(room, "u1") if empty else bytearray(room))
    start = -_address(memory) % mmap.PAGESIZE
    return memory[start : start + size]


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def fill_in_blocks(
    target: memoryview, offset: int, read: Callable[[int, memoryview], object]
) -> bool:
    """Read a range of a file through a small buffer, if that is faster, and say whether it was.

    It is for memory that `new_buffer` did not make, such as that of an array which owns its data.
    """
    if len(target) < _ALIGNED_FROM_BYTES:
        return False
    address = _address(target)
    if (address - offset) % mmap.PAGESIZE not in _SLOW_DISTANCES:
        return False
    block = new_buffer(_BLOCK_BYTES + mmap.PAGESIZE)[
        (offset + mmap.PAGESIZE // 2) % mmap.PAGESIZE :
    ]
    source = _address(block)
    for start in range(0, len(target), _BLOCK_BYTES):
        size = min(_BLOCK_BYTES, len(target) - start)
        read(offset + start, block[:size])
        ctypes.memmove(address + start, source, size)  # It releases the GIL.
    return True


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Start flushing a range to disk without waiting, so that a later fsync is quick."""
    if _sync_file_range:
        _sync_file_range(fd, offset, size, _SYNC_FILE_RANGE_WRITE)


def preallocate(fd: int, size: int) -> None:
    # Not os.posix_fallocate: where the file system lacks the call, that writes every block.
    if _fallocate:
        _fallocate(fd, _FALLOC_FL_KEEP_SIZE, 0, size)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask the kernel to use huge pages for new memory that is about to be filled completely."""
    if _madvise and size >= 2 * _HUGE_PAGE_BYTES:
        skip = -address % mmap.PAGESIZE
        _madvise(address + skip, size - skip, _MADV_HUGEPAGE)


def map_private(fd: int, offset: int, size: int) -> memoryview:
    """Map a range of a file, copy-on-write."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    start, length = offset - skip, size + skip
    if not _mmap:
        return memoryview(mmap.mmap(fd, length, access=mmap.ACCESS_COPY, offset=start))[skip:]
    # Python's own mmap keeps a descriptor open for each mapping, and a model has thousands.
    address = _mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, fd, start)
    if address == c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    view = memory_at(address + skip, size, None)
    weakref.finalize(view.obj, _munmap, address, length).atexit = False
    return view


def exchange(one: str, other: str) -> bool:
    """Exchange two paths in one step, as most file systems of Linux can. Return whether it did."""
    names = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return bool(_renameat2) and _renameat2(*names, _RENAME_EXCHANGE) == 0


def full_sync(fd: int) -> None:
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError:
            pass
    os.fsync(fd)


def open_file_limit() -> int:
    """Return how many files this process may have open."""
    if sys.platform == "win32":
        return _WINDOWS_OPEN_FILES
    limit = os.sysconf("SC_OPEN_MAX")
    return limit if limit > 0 else sys.maxsize


def kernel_identity() -> str:
    """Return an id of the running kernel. File locks are only sure to work within one kernel."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
            return file.read(64).decode().strip()
    except OSError:
        return os.uname().nodename if hasattr(os, "uname") else ""

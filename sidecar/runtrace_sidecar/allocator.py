"""Two requests to glibc's allocator. With any other C library they do nothing."""

import ctypes
import platform

from runtrace.contract.limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_buffers_for_reuse() -> None:
    """Otherwise each batch's pages go back to the kernel, and are faulted in again for the next."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 8 * MIB)


def release_free_memory() -> None:
    """Receiving or parsing a huge message leaves 100 MiB in the heap, unused."""
    if _glibc:
        _glibc.malloc_trim(0)

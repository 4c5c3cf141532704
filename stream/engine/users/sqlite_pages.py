"""Zeroing of the unallocated region of b-tree pages, following SQLite's database file format."""

import os
import struct

PAGE_BYTES = 16384
MAX_PAGE_COUNT = 2**25 - 1
"""Overflow and freelist pages begin with a page number. Up to this count, its first byte is never a b-tree type."""

_HEADER_BYTES_BY_PAGE_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}  # interior index, interior table, leaf index, leaf table
_PAGE_HEADER = struct.Struct(">B2xHH")  # page type, cell count, offset of the cell content area
_CELL_POINTER_BYTES = 2


class InvalidPageError(Exception):
    """A b-tree page header is inconsistent."""


def zero_unallocated_regions(descriptor: int, start_offset: int, byte_count: int) -> None:
    """Zero the gap between the cell pointers and the cells of each b-tree page in a range of a database file.

    Parameters
    ----------
    descriptor
        The file, open for reading and writing.
    start_offset, byte_count
        The range, in multiples of `PAGE_BYTES`. It must exclude the first page, which begins with the file header.
    """
    pages = os.pread(descriptor, byte_count, start_offset)
    for page_offset in range(0, len(pages), PAGE_BYTES):
        page_type, cell_count, content_offset = _PAGE_HEADER.unpack_from(pages, page_offset)
        if page_type not in _HEADER_BYTES_BY_PAGE_TYPE:
            continue
        gap_offset = _HEADER_BYTES_BY_PAGE_TYPE[page_type] + _CELL_POINTER_BYTES * cell_count
        if not gap_offset <= content_offset <= PAGE_BYTES:
            raise InvalidPageError(f"invalid page header at byte {start_offset + page_offset}")
        zeros = bytes(content_offset - gap_offset)
        if not pages.startswith(zeros, page_offset + gap_offset):
            os.pwrite(descriptor, zeros, start_offset + page_offset + gap_offset)

"""What a file says of itself before it is decoded."""

from typing import NamedTuple

MAX_PIXELS = 178_956_970  # Pillow's own limit


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, as stored
    depth: str  # such as "16-bit grey"
    pages: int
    is_animation: bool
    is_deep: bool
    has_extra_bands: bool  # transparency, or bands beyond the colours


def require_usual_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")


def page_among(count: int, page: int | None) -> int:
    """Which of a file's pages to read. A file with one page leaves no choice."""
    if count == 1:
        return 0
    if page is None:
        raise ValueError(
            f"it has several pages, and data.page (in infer, page) must say which to read, "
            f"from 0 to {count - 1}"
        )
    if page >= count:
        raise ValueError(f"data.page is {page}, but its pages are 0 to {count - 1}")
    return page

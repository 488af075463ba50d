"""What an image or a PDF costs, from its pixels or its pages.

Providers charge differently, so each figure is near the dearest of them. What cannot be measured, because it is only a
link or its bytes are no image or PDF, costs a flat `UNMEASURED_TOKENS`.
"""

import binascii
import io
from math import ceil
from typing import Any

UNMEASURED_TOKENS = 1000
PAGE_TOKENS = 1600  # its text, and a picture of it

_PIXELS_PER_TOKEN = 750  # Anthropic's rule
_MOST_IMAGE_TOKENS = 3000  # every provider scales a larger image down
_HEADER_CHARS = 2**20  # of base64: an image's size comes after its metadata, which is seldom long
# The kinds that providers take, by their first bytes.
_IMAGE_TYPES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}

_MOST_PAGES = 100_000
_BYTES_PER_UNREADABLE_PAGE = 100_000
_MOST_PDF_READS = 400_000  # enough for an index of 100,000 objects
_MOST_PDF_STREAM_BYTES = 1_000_000


def image_tokens(url: str) -> int:
    size = image_size(url)
    if size is None:
        return UNMEASURED_TOKENS
    width, height = size
    by_pixels = min(ceil(width * height / _PIXELS_PER_TOKEN), _MOST_IMAGE_TOKENS)
    # OpenAI fits it in 2,048 pixels, and its shorter side in 768, and then counts tiles.
    shrink = min(1, 2048 / max(size), 768 / min(size))
    by_tiles = 85 + 170 * ceil(width * shrink / 512) * ceil(height * shrink / 512)
    return max(by_pixels, by_tiles)


def image_size(url: str) -> tuple[int, int] | None:
    """The width and height of the image in a data URL. Only its header is read."""
    header = _decoded(url[:_HEADER_CHARS])
    if not header.startswith(tuple(_IMAGE_TYPES)):
        return None
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(io.BytesIO(header), exif_rotation=False)
    return (width, height) if width > 0 and height > 0 else None


def image_type(encoded: str) -> str | None:
    """The media type of an image in base64, by its own bytes. None unless it is a kind that providers take."""
    header = _decoded(encoded[:8])
    return next((name for start, name in _IMAGE_TYPES.items() if header.startswith(start)), None)


def file_tokens(url: str) -> int:
    data = _decoded(url)
    if b"%PDF-" not in data[:1024]:
        return UNMEASURED_TOKENS
    return PAGE_TOKENS * (_pages(data) or ceil(len(data) / _BYTES_PER_UNREADABLE_PAGE))


def _decoded(url: str) -> bytes:
    """The bytes of a data URL, or of bare base64, which OpenAI takes for a file. Empty for anything else."""
    start = url.find(",", 0, 300) + 1
    if url.startswith(("http://", "https://")):
        return b""
    try:
        return binascii.a2b_base64(url[start:] + "==")
    except ValueError:
        try:  # it was cut one character into a group
            return binascii.a2b_base64(url[start:-1] + "==")
        except ValueError:
            return b""


class _Rationed(io.BytesIO):
    """Bytes that refuse to be read too often, which bounds the work that a hostile file can cause."""

    reads_left = _MOST_PDF_READS

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise OSError("the file takes too long to read")
        return super().read(size)


def _pages(data: bytes) -> int | None:
    """The count that the PDF itself states, which spares a walk through its pages."""
    import pypdf

    try:
        with pypdf.apply_configuration(
            zlib_maximum_output_length=_MOST_PDF_STREAM_BYTES,
            lzw_maximum_output_length=_MOST_PDF_STREAM_BYTES,
            run_length_maximum_output_length=_MOST_PDF_STREAM_BYTES,
            brotli_maximum_output_length=_MOST_PDF_STREAM_BYTES,
        ):
            root: Any = pypdf.PdfReader(_Rationed(data)).root_object
            pages = int(root["/Pages"]["/Count"])
    except Exception:  # a damaged file can fail in any way
        return None
    return min(pages, _MOST_PAGES) if pages > 0 else None

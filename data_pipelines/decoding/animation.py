"""Distinguishes animated from still images by their first bytes."""

from data_pipelines.storage import filesystem

ANIMATABLE_SUFFIXES = frozenset((".avif", ".heic", ".heif", ".png", ".webp"))

_HEADER_BYTES = 1 << 14  # A PNG's color profile may precede its animation chunk.
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_OVERHEAD_BYTES = 12  # The length, the type and the checksum.
_WEBP_ANIMATION_FLAG = 0b10
_HEIF_SEQUENCE_BRANDS = (b"avis", b"msf1")


def is_animation_file(path: str) -> bool:
    """Returns whether a file is an animated PNG, WebP, AVIF or HEIF. False if it is unreadable.

    Args:
        path: A local or `gs://` file.
    """
    try:
        return is_animation_header(filesystem.read_range(path, 0, _HEADER_BYTES))
    except OSError:
        return False


def is_animation_header(content: bytes) -> bool:
    """Returns whether an image is an animated PNG, WebP, AVIF or HEIF.

    Args:
        content: The file's content, or its start.
    """
    if content.startswith(_PNG_SIGNATURE):
        offset = len(_PNG_SIGNATURE)
        while (chunk_type := content[offset + 4 : offset + 8]) not in (b"acTL", b"IDAT", b""):
            offset += _PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(content[offset : offset + 4])
        frame_count = int.from_bytes(content[offset + 8 : offset + 12])
        return chunk_type == b"acTL" and frame_count > 1
    if content[8:16] == b"WEBPVP8X":
        return bool(int.from_bytes(content[20:21]) & _WEBP_ANIMATION_FLAG)
    brands = content[8 : int.from_bytes(content[:4])] if content[4:8] == b"ftyp" else b""
    return any(brand in brands for brand in _HEIF_SEQUENCE_BRANDS)

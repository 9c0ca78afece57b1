"""Names that a report must escape, and functions that read a report's sections and images."""

import base64
import io
import os
import re

import numpy as np
from PIL import Image, ImageSequence

MARKUP_NAME = '"><img src=x onerror=alert(1)><script>alert(2)'
UNDECODABLE_NAME = os.fsdecode(b"caf\xe9")
SPECIAL_NAMES = [
    MARKUP_NAME,
    "_$\\frac{$ {{ 7*7 }} &amp; 'it'",
    "=猫と犬 مرحبا",
    "W" * 200,
    UNDECODABLE_NAME,
]


def get_displayed_name(name):
    """Returns `name` as a report displays it."""
    name = name if len(name) <= 160 else f"{name[:80]}…{name[-80:]}"
    return name.encode(errors="backslashreplace").decode()


def read_section_ids(path):
    """Returns the IDs of a report's sections, in order."""
    return re.findall(r'<section id="(\w+)"', path.read_text())


def decode_image_frames(uri):
    """Decodes a data URI to an array of shape [T, H, W, 3]."""
    with Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) as image:
        return np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(image)], float)


def decode_images(element, selector):
    """Decodes each image in `element` that matches the CSS `selector`."""
    images = element.locator(selector).all()
    return [decode_image_frames(image.get_attribute("src")) for image in images]

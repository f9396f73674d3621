"""Fitting the images of a request to its model. The session keeps the originals.

An image and its limits always give the same bytes, so a provider's prompt cache lasts.
"""

import asyncio
import base64
import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageOps

from toolweave._agent.messages import images_of
from toolweave._sessions.projection import Message

# Decoded, it takes four bytes for each pixel, and more for each row.
_MAX_PIXELS, _MAX_SIDE = 64_000_000, 65_535
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
# Every provider takes these.
_SENT_AS_THEY_ARE = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg"}
_JPEG_QUALITY = 80
# Gemini takes 20 MB in a request, and Anthropic 100 images.
_REQUEST_BYTES, _REQUEST_IMAGES = 18_000_000, 100
_CACHED_BYTES, _CACHED_SIZES = 64 << 20, 10_000


class ImageLimits(NamedTuple):
    """The most pixels that an image may have on a side, and the most bytes that its base64 may take."""

    side: int
    bytes: int


class _Fitted(NamedTuple):
    """What a model gets for an image. With no `mime_type` it gets only the note, and with no `data` the original."""

    note: str = ""
    mime_type: str = ""
    data: str = ""


class _Key(NamedTuple):
    """What decides how an image is fitted."""

    digest: bytes
    limits: ImageLimits | None


class _Measured(NamedTuple):
    """An original image, and its size once it is fitted."""

    key: _Key
    data: str
    sent_bytes: int


# One image is decoded at a time, which bounds the memory. The lock also guards the caches.
_lock = threading.RLock()
_cache: dict[_Key, _Fitted] = {}
_sizes: dict[_Key, int] = {}


async def with_fitted_images(messages: Sequence[Message], limits: ImageLimits | None) -> Sequence[Message]:
    """Give the messages with each image as the model takes it, and a note on any change. With None it takes none."""
    if not any(map(images_of, messages)):
        return messages
    data = [str(image.get("data")) for message in messages for image in images_of(message)]
    # A thread each, so that a cancellation stops the work after one image.
    measured = [await asyncio.to_thread(_measure, one, limits) for one in data]
    first = _first_shown([image.sent_bytes for image in measured])
    left_out = [_Fitted("is no longer shown, since a request has room only for the newer ones")] * first
    shown = [await asyncio.to_thread(_cached_fit, image.key, image.data) for image in measured[first:]]
    in_order = iter(left_out + shown)
    return [_with_images(message, in_order) if images_of(message) else message for message in messages]


def _first_shown(sizes: Sequence[int]) -> int:
    """Give the index of the oldest image that a request has room for.

    Leaving one out ends the provider's cache. So each time that the room is full, half of it is freed.
    """
    first = total = 0
    for last, size in enumerate(sizes):
        total += size
        if total > _REQUEST_BYTES or last - first >= _REQUEST_IMAGES:
            while first < last and (total > _REQUEST_BYTES // 2 or last - first >= _REQUEST_IMAGES // 2):
                total, first = total - sizes[first], first + 1
    return first


def _with_images(message: Message, in_order: Iterator[_Fitted]) -> Message:
    blocks: list[dict[str, Any]] = []
    count, number = len(images_of(message)), 0
    for block in message["content"]:
        if block.get("type") != "image":
            blocks.append(block)
            continue
        fitted, number = next(in_order), number + 1
        if fitted.note:
            which = f"Image {number} of {count}" if count > 1 else "The image"
            blocks.append({"type": "text", "text": f"[{which} {fitted.note}]"})
        if fitted.mime_type:
            blocks.append({"type": "image", "data": fitted.data or block["data"], "mimeType": fitted.mime_type})
    return message | {"content": blocks}


def _measure(data: str, limits: ImageLimits | None) -> _Measured:
    """Find the size of an image once it is fitted. That is remembered for longer than the image is."""
    key = _Key(sha256(data.encode(errors="replace")).digest(), limits)
    with _lock:
        if key not in _sizes:
            if len(_sizes) >= _CACHED_SIZES:
                del _sizes[next(iter(_sizes))]
            fitted = _cached_fit(key, data)
            _sizes[key] = len(fitted.data or data) if fitted.mime_type else 0
        return _Measured(key, data, _sizes[key])


def _cached_fit(key: _Key, data: str) -> _Fitted:
    with _lock:
        if key in _cache:
            # The one that was used last goes to the end.
            fitted = _cache[key] = _cache.pop(key)
            return fitted
        fitted = _cache[key] = _fit(data, key.limits)
        size = sum(len(one.data) + 1024 for one in _cache.values())
        while size > _CACHED_BYTES:
            size -= len(_cache.pop(next(iter(_cache))).data) + 1024
    return fitted


def _fit(data: str, limits: ImageLimits | None) -> _Fitted:
    too_large = _Fitted(f"is not shown, since it has more than {_MAX_PIXELS:,} pixels, or {_MAX_SIDE:,} on a side")
    try:
        with Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS) as image:
            if not limits:
                return _Fitted(f"is not shown, since this model cannot see images. It is {_size_of(image)}")
            if image.width * image.height > _MAX_PIXELS or max(image.size) > _MAX_SIDE:
                return too_large
            return _fit_opened(image, len(data), limits)
    except Image.DecompressionBombError:
        return too_large
    except Exception:
        # Pillow raises many kinds of error for a damaged file. A provider would refuse every request that had it.
        return _Fitted("is not shown, since it is damaged, or is no PNG, JPEG, GIF or WebP")


def _fit_opened(opened: Image.Image, size: int, limits: ImageLimits) -> _Fitted:
    opened.load()
    is_upright = True
    # Damaged metadata does the pixels no harm.
    with suppress(Exception):
        is_upright = opened.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if opened.format in _SENT_AS_THEY_ARE and is_upright and max(opened.size) <= limits.side and size <= limits.bytes:
        return _Fitted(mime_type=_SENT_AS_THEY_ARE[opened.format])
    is_photo, is_animated = opened.format in ("JPEG", "MPO"), getattr(opened, "is_animated", False)
    if not is_upright:
        ImageOps.exif_transpose(opened, in_place=True)
    original, side = _in_eight_bits(opened), min(limits.side, max(opened.size))
    while True:
        scale = side / max(original.size)
        wanted = max(1, round(original.width * scale)), max(1, round(original.height * scale))
        image = original.resize(wanted, Image.Resampling.LANCZOS, reducing_gap=3.0)
        # Text and drawings stay sharp as PNG.
        for mime_type in ("image/jpeg",) if is_photo else ("image/png", "image/jpeg"):
            if len(data := _encode(image, mime_type)) <= limits.bytes:
                notes = [f"is shown at {_size_of(image)}, and is really {_size_of(original)}"] if scale < 1 else []
                notes += ["shows only its first frame"] if is_animated and not is_photo else []
                return _Fitted(". It ".join(notes), mime_type, data)
        if side == 1:
            return _Fitted("is not shown, since it cannot be made small enough")
        side = max(1, side * 3 // 4)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Give an image in RGB, with alpha if it has any."""
    if image.mode == "I;16":
        # Converting would turn every value above 255 to white.
        image = image.point(lambda value: value / 256)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _encode(image: Image.Image, mime_type: str) -> str:
    """Give an image in base64, without its metadata."""
    file, image.info = io.BytesIO(), {}
    if mime_type == "image/png":
        image.save(file, "PNG")
    else:
        on_white = Image.new("RGB", image.size, "white")
        on_white.paste(image, mask=image if image.mode == "RGBA" else None)
        on_white.save(file, "JPEG", quality=_JPEG_QUALITY)
    return base64.b64encode(file.getvalue()).decode()


def _size_of(image: Image.Image) -> str:
    return f"{image.width}x{image.height} pixels"

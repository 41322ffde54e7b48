"""The row of the table of node types for Pillow's images, which keeps every part of one."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from shmtensor._os.late_imports import np
from shmtensor._tree.node_types import NodeType, imported


class Images(NodeType):
    """Pillow's, as the decoded pixels of each frame, with their palettes, `info` and attributes.

    The details of one frame are its mode, size, palette and info, and then its attributes if it
    has any. Those of several are the number of the current one, and a list of each one's details.
    """

    name = "PIL.Image"
    plain = object

    def matches(self, value: Any) -> bool:
        return isinstance(value, imported("PIL.Image", "Image"))

    def count_frames(self, value: Any) -> int:
        try:
            return int(getattr(value, "n_frames", 1))
        except ValueError:  # its file is closed, so it has only the frame that was loaded
            return 1

    def split(self, value: Any) -> tuple[Any, Any]:
        own = _split_frame(value)
        count = self.count_frames(value)
        if count == 1:
            return own
        current = value.tell()
        frames = [own if n == current else _split_frame_at(value, n) for n in range(count)]
        pixels, (mode, size, *_) = own
        with contextlib.suppress(*_UNREADABLE):
            value.seek(current)
            if (value.mode, value.size) == (mode, size) and value.tobytes() != pixels.data:
                value.frombytes(pixels.data)  # seeking has undone what was drawn on it
        return [pixels for pixels, _ in frames], [current, [details for _, details in frames]]

    def join(self, plain: Any, details: Any) -> Any:
        if type(plain) is not list:
            return _join_frame(plain, details)
        from shmtensor._items.frames import Frames

        current, each = details
        frames = [
            str(details) if pixels is None else _join_frame(pixels, details)
            for pixels, details in zip(plain, each, strict=True)
        ]
        if not 0 <= current < len(frames):
            raise ValueError(f"an image of {len(frames)} frames is at frame {current}")
        return Frames(frames, current)


# What an image that was opened from a file says about that, and a plain image does not.
_FILE_ATTRIBUTES = ("format", "filename", "text", "quantization")
_UNREADABLE = (EOFError, OSError, SyntaxError, ValueError)  # from a damaged or a closed file


def _split_frame_at(image: Any, number: int) -> tuple[Any, Any]:
    """For a frame that cannot be read, the reason. It matters only to one who seeks there."""
    try:
        image.seek(number)
        return _split_frame(image)
    except _UNREADABLE as error:
        return None, str(error)


def _split_frame(image: Any) -> tuple[Any, list[Any]]:
    pixels = np.frombuffer(image.tobytes(), np.uint8)  # this loads the image, and its palette
    has_palette = image.palette and image.mode in ("P", "PA", "L", "LA")
    palette = (image.getpalette(image.palette.mode), image.palette.mode) if has_palette else None
    notes: dict[str, Any] = {}
    info = {key: item for key, item in image.info.items() if _is_plain(item)}
    if len(info) < len(image.info):
        notes["info"] = _tagged(image.info)
    for name in _FILE_ATTRIBUTES:
        found = getattr(image, name, None) if name != "text" else _text_of(image)
        if found:
            notes[name] = _tagged(found)
    if hasattr(image, "tag_v2"):  # a TIFF's
        kinds = image.tag_v2.tagtype
        notes["tags"] = [
            [tag, int(kinds[tag]), _tagged(each)] for tag, each in image.tag_v2.items()
        ]
    elif vars(image).get("_exif"):  # it may have been edited
        notes["exif"] = image.getexif().tobytes()
    details = [image.mode, image.size, palette, info]
    return pixels, [*details, notes] if notes else details


def _text_of(image: Any) -> Any:
    """The `text` of an animated PNG would seek to its last frame and back."""
    return vars(image).get("text") or vars(image).get("_text")


def _join_frame(pixels: Any, details: Any) -> Any:
    from PIL import Image, TiffImagePlugin

    mode, size, palette, info, *more = details
    image = Image.frombytes(mode, size, pixels.data)
    if palette:
        image.putpalette(*palette)
    image.info = info
    notes = more[0] if more else {}
    for name in ("info", *_FILE_ATTRIBUTES):
        if name in notes:
            setattr(image, name, _untagged(notes[name]))
    if "exif" in notes:
        image.getexif().load(notes["exif"])
    if "tags" in notes:
        tags = TiffImagePlugin.ImageFileDirectory_v2()
        for tag, kind, each in notes["tags"]:
            tags.tagtype[tag] = kind
            tags[tag] = _untagged(each)
        image.getexif().update(tags)  # first, since Pillow takes whatever has `tag_v2` for a file
        vars(image)["tag_v2"] = tags
    return image


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, bytes)


def _tagged(value: Any) -> Any:
    """An image's metadata as plain data. What is not plain becomes a list of a tag and parts."""
    if _is_plain(value):
        return value
    if isinstance(value, imported("PIL.TiffImagePlugin", "IFDRational")):
        return ["rational", value.numerator, value.denominator]  # type: ignore[attr-defined]
    if isinstance(value, imported("PIL.PngImagePlugin", "iTXt")):
        return ["iTXt", "".join(value), value.lang, value.tkey]  # type: ignore[attr-defined,arg-type]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return ["dict", *([_tagged(key), _tagged(item)] for key, item in value.items())]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(_tagged, value)]
    return ["other", value]  # which is refused, unless a record's details can hold it


def _untagged(value: Any) -> Any:
    from PIL import PngImagePlugin, TiffImagePlugin

    if type(value) is not list:
        return value
    match value:
        case ["rational", numerator, denominator]:
            return TiffImagePlugin.IFDRational(numerator, denominator)
        case ["iTXt", text, language, key]:
            return PngImagePlugin.iTXt(text, language, key)
        case ["dict", *pairs]:
            return {_untagged(key): _untagged(item) for key, item in pairs}
        case ["list", *parts]:
            return [*map(_untagged, parts)]
        case ["tuple", *parts]:
            return tuple(map(_untagged, parts))
    return value[1]

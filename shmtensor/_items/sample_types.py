"""More rows for the table of node types: classes that samples are made of, and weights are not."""

from typing import Any

from shmtensor._os.late_imports import np
from shmtensor._tree import node_types
from shmtensor._tree.node_types import NodeType, imported


class BatchEncodings(NodeType):
    """What a tokenizer returns. Its `encodings` give `word_ids()` and the like."""

    name = "BatchEncoding"
    plain = dict

    def matches(self, value: Any) -> bool:
        return type(value) in imported("transformers.tokenization_utils_base", self.name)

    def split(self, value: Any) -> tuple[Any, Any]:
        states = value.encodings and [encoding.__getstate__() for encoding in value.encodings]
        return dict(value), [states, value.n_sequences]

    def join(self, plain: Any, details: Any) -> Any:
        from tokenizers import Encoding
        from transformers import BatchEncoding

        states, n_sequences = details
        encodings = states and [Encoding() for _ in states]
        for encoding, state in zip(encodings or (), states or (), strict=True):
            encoding.__setstate__(state)
        return BatchEncoding(plain, encodings, n_sequences=n_sequences)


class BatchFeatures(NodeType):
    """What an image processor or a feature extractor returns."""

    name = "BatchFeature"
    plain = dict

    def matches(self, value: Any) -> bool:
        return type(value) in (
            *imported("transformers.feature_extraction_utils", self.name),
            *imported("transformers.image_processing_base", self.name),
        )

    def join(self, plain: Any, details: Any) -> Any:
        from transformers import BatchFeature

        return BatchFeature(plain)


class Images(NodeType):
    """Pillow's, as their decoded pixels. Of `info`, only the plain values are kept."""

    name = "PIL.Image"
    plain = object

    def matches(self, value: Any) -> bool:
        return isinstance(value, imported("PIL.Image", "Image"))

    def split(self, value: Any) -> tuple[Any, Any]:
        pixels = np.frombuffer(value.tobytes(), np.uint8)  # this loads the image, and its palette
        palette = value.palette and (value.getpalette(value.palette.mode), value.palette.mode)
        info = {key: item for key, item in value.info.items() if _is_plain(item)}
        return pixels, [value.mode, value.size, palette, info]

    def join(self, plain: Any, details: Any) -> Any:
        from PIL import Image

        mode, size, palette, info = details
        image = Image.frombytes(mode, size, plain.data)
        if palette:
            image.putpalette(*palette)
        image.info = info
        return image


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, bytes)


TABLE = node_types.TABLE | {row.name: row for row in (BatchEncodings(), BatchFeatures(), Images())}


def type_of(value: object) -> NodeType | None:
    return next((row for row in TABLE.values() if row.matches(value)), None)

"""More rows for the table of node types: classes that samples are made of, and weights are not."""

from typing import Any

from shmtensor._items.images import Images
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


TABLE = node_types.TABLE | {row.name: row for row in (BatchEncodings(), BatchFeatures(), Images())}


def type_of(value: object) -> NodeType | None:
    return next((row for row in TABLE.values() if row.matches(value)), None)

"""A manifest's stored bytes, and the refusal of one whose fields have the wrong types."""

import msgpack
import pytest

from shmtensor import InvalidRequestError
from shmtensor._tree.manifest import Layout, Manifest, check_layout, validate

FIELDS = {
    "format": 1,
    "tree": ["dict", ["w"], [0]],
    "layouts": [["int32", [4], [1], False, False]],
    "storage_segments": [0],
    "storage_offsets": [0],
    "storage_sizes": [16],
    "view_layouts": [0],
    "view_storages": [0],
    "view_offsets": [0],
    "notes": {"a": "b"},
}


def test_a_manifest_is_stored_as_these_fields_in_this_order():
    packed = msgpack.packb(FIELDS)
    assert validate(packed, [16]) == (16, 1)
    assert Manifest.decode(packed).encode() == packed


@pytest.mark.parametrize("missing", [key for key in FIELDS if key != "notes"])
def test_a_missing_field_is_named(missing):
    packed = msgpack.packb({key: FIELDS[key] for key in FIELDS if key != missing})
    with pytest.raises(InvalidRequestError, match=f"malformed.*{missing}"):
        validate(packed, [16])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2, "layouts": None, "more": 1}, "has format 2"),
        ({"storage_offsets": [-64]}, ">= 0.*storage_offsets"),
        ({"storage_offsets": [1 << 63]}, "<= .*storage_offsets"),
        ({"storage_offsets": [0, 0]}, "columns of storages differ"),
        ({"storage_sizes": [0]}, ">= 1.*storage_sizes"),
        ({"view_layouts": [False]}, "got `bool`.*view_layouts"),
        ({"view_layouts": [1]}, "view_layouts must be less than 1"),
        ({"view_storages": [-2]}, ">= -1.*view_storages"),
        ({"view_offsets": []}, "columns of views differ"),
        ({"layouts": [["int32", [4], [1], 0, False]]}, "Expected `bool`.*layouts"),
        ({"layouts": [["int32", [1] * 65, [1] * 65]]}, "length <= 64.*layouts"),
        ({"notes": {"a": 1}}, "Expected `str`.*notes"),
        ({"tree": ["int", "xyz"]}, "malformed node"),
        ({"tree": ["scalar", "O", b""]}, "malformed node"),
        ({"tree": ["composite", "quantized", {}, [1]]}, "unknown view"),
        ({"tree": ["composite", "quantized", {}, [False]]}, "unknown view"),
    ],
)
def test_a_bad_field_is_named(changes, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        validate(msgpack.packb(FIELDS | changes), [16])


@pytest.mark.parametrize("field", ["tree", "layouts", "view_offsets"])
def test_an_array_that_only_claims_its_items_is_refused_as_cut_short(field):
    packed = msgpack.packb(FIELDS | {field: "MARK"}).replace(b"\xa4MARK", b"\xdd\xff\xff\xff\xff")
    with pytest.raises(InvalidRequestError, match="truncated"):
        validate(packed, [16])


@pytest.mark.parametrize("shape", [(-1,), (1 << 70,), (1.0,), (True,), [1], None])
def test_a_layout_from_a_file_is_held_to_the_same_types(shape):
    with pytest.raises(InvalidRequestError, match="shape"):
        check_layout(Layout("int32", shape, (1,)))

"""What we rely on in torch's private parts. A failure here means that torch has changed."""

import os
import weakref

import pytest
import torch

from shmtensor._frameworks.torch import private
from shmtensor._os import libc


def test_a_storage_over_an_fd_is_shared_and_gives_the_fd_back():
    fd = libc.memfd_create("test")
    os.write(fd, b"abcd")
    storage = private.shared_storage(fd, 4)
    handle, offset = private.shared_file(storage)
    assert (storage.is_shared(), bytes(storage.tolist()), offset) == (True, b"abcd", 0)
    assert os.path.sameopenfile(fd, handle.fd)
    os.close(fd)


def test_a_named_file_has_its_data_after_the_header():
    storage = torch.tensor([1, 2, 3], dtype=torch.uint8).untyped_storage()
    storage._share_filename_cpu_()
    address = storage.data_ptr()
    handle, offset = private.shared_file(storage)
    assert os.pread(handle.fd, 99, offset) == b"\1\2\3"
    assert storage.data_ptr() == address


@pytest.mark.skipif(not private.can_swap_memory(), reason="this torch cannot swap memory")
def test_swapping_memory_reaches_every_view():
    tensor = torch.zeros(2)
    view = tensor[1:]
    private.swap_memory(tensor.untyped_storage(), torch.ones(2).untyped_storage())
    assert view.item() == 1


def test_an_attribute_of_a_storage_lives_exactly_as_long_as_its_last_view():
    tensor, tag = torch.zeros(2), type("Tag", (), {})()
    tensor.untyped_storage().tag, alive = tag, weakref.ref(tag)
    view = tensor[1:]
    assert private.identity(view.untyped_storage()) == private.identity(tensor.untyped_storage())
    del tensor, tag
    assert alive() is view.untyped_storage().tag
    del view
    assert alive() is None

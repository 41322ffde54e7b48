import asyncio
import weakref
from queue import Full

import numpy as np
import pytest
import torch

from shmtensor import InvalidRequestError, Queue


def place(tensor):
    """The file and the offset in it of a tensor's first byte."""
    address = tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.ctypes.data
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *_ in map(str.split, maps):
            low, high = (int(end, 16) for end in span.split("-"))
            if low <= address < high:
                return inode, address - low
    raise AssertionError("the tensor points at no mapping")


@pytest.mark.parametrize("dtype", [np.float32, "int8", torch.float32, torch.bfloat16, torch.cfloat])
@pytest.mark.parametrize("shape", [(), 5, (3, 1000)])
def test_an_item_arrives_in_the_memory_that_was_filled(client, shape, dtype):
    queue = Queue(client=client)
    with queue.reserve(shape, dtype) as tensor:
        tensor[...] = 7
        filled = (type(tensor), tensor.shape, tensor.dtype, place(tensor))
        assert queue.empty()
    item = queue.get_nowait()
    assert (type(item), item.shape, item.dtype, place(item)) == filled
    assert (item == 7).all()


@pytest.mark.parametrize("dtype", [np.int32, torch.int32])
def test_a_write_after_the_block_does_not_reach_the_item(client, dtype):
    queue = Queue(client=client)
    with queue.reserve(4, dtype) as tensor:
        tensor[:] = 1
    with pytest.raises((ValueError, IndexError)):
        tensor[0] = 9
    with queue.reserve((2, 2), dtype) as tensor:
        for row in tensor:
            row[:] = 2
    row[:] = 9
    with queue.reserve((0, 3), dtype):
        pass
    assert [queue.get().tolist() for _ in range(3)] == [[1] * 4, [[2, 2]] * 2, []]


@pytest.mark.parametrize("dtype", [np.int32, torch.int32])
def test_nor_does_one_through_a_view_that_took_the_variables_place(client, dtype):
    queue = Queue(client=client)
    with queue.reserve((2, 2), dtype) as tensor:
        tensor = tensor.reshape(-1)
        tensor[:] = 1
    tensor[:] = 9
    assert queue.get().tolist() == [[1, 1]] * 2


def test_a_tensor_that_was_reshaped_in_place_arrives_as_it_is(client):
    queue = Queue(client=client)
    with queue.reserve((2, 3), torch.int64) as tensor:
        tensor.copy_(torch.arange(6).view(2, 3)).t_()
    assert queue.get().tolist() == [[0, 3], [1, 4], [2, 5]]


def test_an_exception_queues_nothing_and_frees_the_slot(client):
    queue = Queue(client=client)
    for _ in range(100):
        with pytest.raises(ZeroDivisionError), queue.reserve(1 << 20, np.uint8) as tensor:
            tensor[0] = 1 // 0
    assert queue.empty()
    assert client.stats().used_bytes < 8 << 20


def test_it_keeps_to_the_limits(client):
    queue = Queue(1, max_bytes="1KiB", client=client)

    async def fill():
        async with queue.reserve(2, int) as array:
            array[:] = 3

    asyncio.run(fill())
    with pytest.raises(Full), queue.reserve(2, int, timeout=0.01):
        raise AssertionError("the work would be wasted")
    with pytest.raises(InvalidRequestError, match="raise max_bytes"), queue.reserve(999, int):
        pass
    assert queue.get().tolist() == [3, 3]


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        (-1, int, "shape is"),
        ((1.5,), int, "shape is"),
        (1, "?!", "dtype is"),
        (1, object, "astype"),
    ],
)
def test_bad_arguments_are_refused(client, shape, dtype, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Queue(client=client).reserve(shape, dtype)


@pytest.mark.parametrize("wrap", [torch.from_numpy, memoryview])
def test_a_write_through_a_wrapper_in_the_variables_place_does_not_reach_the_item(client, wrap):
    queue = Queue(client=client)
    with queue.reserve(1, np.int32) as array:
        array = wrap(array)
        array[0] = 1
    array[0] = 9
    assert queue.get().tolist() == [1]


def test_the_end_of_the_block_keeps_none_of_the_callers_variables_alive(client):
    queue = Queue(client=client)
    other = np.ones(1)
    reference = weakref.ref(other)
    with queue.reserve(1, np.int32):
        pass
    del other
    assert reference() is None

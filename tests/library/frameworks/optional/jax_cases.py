import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shmtensor import InvalidRequestError
from tests.library.frameworks.optional import samples
from tests.library.frameworks.optional.samples import (
    DTYPES,
    MATRIX,
    WIDE_DTYPES,
    contents,
    shapes_of,
)

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)


def is_shared(array):
    return samples.is_the_daemons(array.unsafe_buffer_pointer())


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "dtype", [*DTYPES, *WIDE_DTYPES, "uint16", "uint32", "uint64", "float8_e8m0fnu"]
)
def test_every_dtype_comes_without_a_copy_and_goes_back(through, dtype):
    sent = shapes_of(dtype)
    got = through(sent, "jax")
    assert all(isinstance(array, jax.Array) for array in got)
    assert all(is_shared(array) for array in got if array.size)
    assert contents(map(np.asarray, got)) == contents(sent)
    assert contents(through(got, "numpy")) == contents(sent)


@pytest.mark.parametrize(
    ("leaf", "cure"),
    [
        (np.array([1 << 40]), "JAX_ENABLE_X64"),
        (np.array(0.1), "narrow its float64 to float32"),
        (np.array(["text"]), "framework='numpy'"),
        (MATRIX.T, "not contiguous"),
        (np.broadcast_to(MATRIX[0], (3, 6)), "not contiguous"),
        (MATRIX[1:], "not aligned to 64 bytes"),
    ],
)
def test_what_jax_would_narrow_or_copy_is_refused_by_path(client, through, leaf, cure):
    for keys in (None, ["odd"]):
        with pytest.raises(InvalidRequestError, match=rf"get tree\['odd'\]\[0\]: .*{cure}"):
            through({"fine": MATRIX, "odd": [leaf]}, "jax", keys=keys)
    assert is_shared(client.get("tree", framework="jax", keys=["fine"])["fine"])


def test_ties_are_kept(through):
    array = jnp.arange(4.0)
    first, second = through([array, array], "jax")
    assert first is second


def test_the_lease_lasts_as_long_as_the_arrays(client, through, wait_for_no_lease):
    array = through([MATRIX, MATRIX[:1]], "jax")[1]
    assert client.info("tree").num_leases == 1
    assert array.sum() == 15
    del array
    wait_for_no_lease()


def test_a_computation_outlives_its_input_and_is_awaited_by_put(through):
    result = through(np.ones((512, 512), "float32"), "jax")
    for _ in range(3):
        result = result @ result
    assert (through(result, "numpy") == 512.0**7).all()


@pytest.mark.parametrize("mode", ["copy_on_write", "read_only"])
def test_donation_writes_nothing_to_shared_memory(through, mode):
    whole, donated = through([ones := np.ones(1 << 16, "float32"), ones[:-16]], "jax", mode=mode)
    assert (jax.jit(lambda x: x + 1, donate_argnums=0)(donated) == 2).all()
    assert (whole == 1).all()


def test_a_sharded_array_is_published_whole(through):
    mesh = jax.sharding.Mesh(jax.devices(), "columns")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "columns"))
    assert through(jax.device_put(MATRIX, sharding), "jax").tolist() == MATRIX.tolist()


def test_what_has_no_plain_data_is_refused_by_path(client):
    def refused(leaf, cure):
        with pytest.raises(InvalidRequestError, match=re.escape("tree['odd']: ") + f".*{cure}"):
            client.put("never", {"odd": leaf})

    deleted = jnp.ones(2)
    deleted.delete()
    refused(deleted, "deleted or donated")
    refused(jax.random.key(0), "key_data")
    refused(jnp.ones(2, "int4"), "astype")
    jax.jit(lambda tracer: refused(tracer, "outside jit"))(1.0)


def test_create_is_refused(client):
    with pytest.raises(InvalidRequestError, match="filled in place"):
        client.create("draft", 2, "float32", framework="jax").__enter__()


def test_an_entry_that_can_change_is_refused(client, run, daemon):
    run(daemon, "import torch; client.share('live', torch.ones(16))").finish()
    for _ in range(3):  # enough for a repeated get
        copy = jnp.array(client.get("live", framework="numpy")).block_until_ready()
    for get, mode in [(client.get, None), (client.get, "read_only"), (client.lease, None)]:
        with pytest.raises(InvalidRequestError, match="never changes"):
            get("live", framework="jax", mode=mode)
    client.get("live", framework="numpy")[:] = 2
    assert copy.tolist() == [1] * 16

"""Descriptions of objects, and the choice of one for each class."""

import collections
import copyreg
import fcntl
import io
import os
import stat
import struct
import sys
import types
from collections.abc import Callable
from typing import Any

from shmtensor._identity import arrays, code, libraries, stamps
from shmtensor._identity.code import attributes
from shmtensor._identity.findings import Description, Findings, Underivable, fact

Describer = Callable[[Any, Findings], Description]

_POINTER = struct.calcsize("P")
_HOOK = "_shmtensor_identity"


def _nothing(thing: Any, findings: Findings) -> Description:
    """For what serves the work, but is no part of its result."""
    yield b"nothing"


def _pool(pool: Any, findings: Findings) -> Description:
    yield "", type(pool)


def _refuse(thing: Any, findings: Findings) -> Description:
    raise Underivable


def _by(*names: str) -> Describer:
    """For a class whose objects are fully described by these attributes."""

    def describe(thing: Any, findings: Findings) -> Description:
        yield "", type(thing)
        for name in names:
            yield "", getattr(thing, name, None)

    return describe


def _hooked(thing: Any, findings: Findings) -> Description:
    """For a class of ours that returns, from `_shmtensor_identity()`, what it stands for."""
    yield "", type(thing)
    yield "", getattr(thing, _HOOK)()


def _sequence(items: Any, findings: Findings) -> Description:
    yield fact(type(items).__name__)
    for item in list(items):
        yield "", item


def _mapping(mapping: Any, findings: Findings) -> Description:
    yield b"dict"
    for key, value in list(mapping.items()):
        yield "", key
        yield f"[{key!r}]" if type(key) is str else "", value


def _reference(reference: Any, findings: Findings) -> Description:
    yield "", reference()


def _shared_value(value: Any, findings: Findings) -> Description:
    yield "", value.get_obj()


def _environment(environ: Any, findings: Findings) -> Description:
    findings.used.add("environ")
    yield b"environ"


def _file(file: Any, findings: Findings) -> Description:
    if isinstance(file, io.TextIOWrapper):
        yield fact(file.encoding, file.errors)
    if file.closed:
        yield "", file.name if "r" in getattr(file, "mode", "") else None
        return
    if not file.readable() or file is sys.stdout or file is sys.stderr:
        return
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise Underivable("it is not a regular file")
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_RDWR:
        file.flush()
    yield stamps.settled(file.fileno(), os.fstat(file.fileno())) + fact(file.tell())


def _generator(generator: Any, findings: Findings) -> Description:
    """Whether its state counts is decided at the end, when it is known what the code uses."""
    label = findings.label
    yield "", type(generator)
    shared = (
        getattr(sys.modules.get("random"), "_inst", None),
        getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None),
        getattr(sys.modules.get("torch"), "default_generator", None),
    )
    if any(generator is each for each in shared):
        return
    bits = getattr(generator, "bit_generator", getattr(generator, "_bit_generator", None))
    if bits is not None:
        entropy = getattr(bits.seed_seq, "entropy", None)
        if isinstance(entropy, int) and entropy >= 2**64:
            return  # it was given no seed
        state = [bits.state, list(bits.state["state"].get("key", ()))]
    elif hasattr(generator, "getstate"):
        state = generator.getstate()
    else:
        state = generator.get_state().tolist()
    findings.generators.append((label, fact(state)))


def _client(client: Any, findings: Findings) -> Description:
    findings.clients.append(client)
    yield b"client"


def _lease(lease: Any, findings: Findings) -> Description:
    """A small or unnamed version goes by its contents, as each job may well put it anew."""
    entry = lease.entry
    if entry.name is None or entry.writable or entry.nbytes < arrays.LARGE:
        yield "", lease.tensors
    else:
        yield fact(entry.name, entry.version, entry.created)
        yield "", lease._viewing


def _shared_list(records: Any, findings: Findings) -> Description:
    yield "", type(records)
    yield "", records.__getstate__()


def _cached_dataset(cached: Any, findings: Findings) -> Description:
    yield "", type(cached)
    yield ".dataset", cached.dataset
    yield ".transform", cached.transform


def _native_library(library: Any, findings: Findings) -> Description:
    findings.libraries.add("ctypes")
    yield "", library._name


def _hdf5(node: Any, findings: Findings) -> Description:
    """A file of h5py's, or a group or a dataset in one."""
    if node.file.mode != "r" or node.file.driver != "sec2":
        raise Underivable("it is not a plain file that is open only to read")
    yield "", type(node)
    fd = node.file.id.get_vfd_handle()
    yield fact(node.name, stamps.settled(fd, os.fstat(fd)))


def has_only_attributes(cls: type) -> bool:
    """Whether its objects have no room for anything but a `__dict__` and slots."""
    pointers = len(slots_of(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return not cls.__itemsize__ and cls.__basicsize__ <= object.__basicsize__ + pointers * _POINTER


def slots_of(cls: type) -> list[Any]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _instance(cls: type) -> Describer:
    """For an object that goes by its attributes, whatever a `__getstate__` would leave out."""
    slots = slots_of(cls)
    contents = next((each for each in _BUILT_IN if issubclass(cls, each)), None)
    is_native = contents is None and not has_only_attributes(cls)

    def describe(thing: Any, findings: Findings) -> Description:
        yield "", cls
        if contents is not None:
            yield "", _BUILT_IN[contents](thing)
            if isinstance(thing, collections.defaultdict):
                yield "", thing.default_factory
        elif is_native:
            yield from _pickled(thing, findings)
        if cls.__dictoffset__:
            yield from attributes(object.__getattribute__(thing, "__dict__"))
        for slot in slots:
            try:
                value = slot.__get__(thing)
            except AttributeError:
                yield b"unset"
            else:
                yield f".{slot.__name__}", value

    return describe


def _pickled(thing: Any, findings: Findings) -> Description:
    reducer = copyreg.dispatch_table.get(type(thing))
    try:
        recipe: Any = reducer(thing) if reducer else thing.__reduce_ex__(4)
    except Exception as error:
        if not has_only_attributes(type(thing)):
            raise Underivable from error
        yield from _instance(type(thing))(thing, findings)
        return
    yield "", type(thing)
    if isinstance(recipe, str):
        yield fact(recipe)
        yield "", getattr(thing, "__wrapped__", None)
        return
    for position, part in enumerate(recipe):
        if position == 2 and type(part) is dict:
            yield from attributes(part)
        else:
            yield "", list(part) if position in (3, 4) and part is not None else part


def _dict_items(thing: Any) -> dict[Any, Any]:
    """`OrderedDict.move_to_end` does not reorder the dict beneath."""
    is_ordered = isinstance(thing, collections.OrderedDict)
    return dict(collections.OrderedDict.items(thing) if is_ordered else dict.items(thing))


# For a subclass of each of these, how to get the plain value without running the subclass's code.
_BUILT_IN: dict[type, Callable[[Any], object]] = {
    dict: _dict_items,
    list: list.copy,
    tuple: lambda thing: tuple(tuple.__iter__(thing)),
    set: lambda thing: set(set.__iter__(thing)),
    frozenset: lambda thing: set(frozenset.__iter__(thing)),
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
}

_NO_PART = """
    _thread.lock _thread.RLock threading._RLock threading.Condition threading.Semaphore
    threading.Event threading.Barrier threading.Thread asyncio.Lock asyncio.Semaphore
    multiprocessing.SemLock multiprocessing.Condition multiprocessing.Event
    multiprocessing.BaseContext filelock.BaseFileLock logging.Logger logging.LoggerAdapter
    logging.Handler loguru.Logger tqdm.tqdm rich.Console rich.Progress torch.SummaryWriter
    random.SystemRandom _pytest.EncodedFile
"""
_GENERATORS = "random.Random numpy.Generator numpy.RandomState torch.Generator"
_FILES = "_io.FileIO _io.BufferedReader _io.BufferedWriter _io.BufferedRandom _io.TextIOWrapper"
_BUFFERS = """
    builtins.bytearray builtins.memoryview mmap.mmap array.array pyarrow.Buffer
    _ctypes._SimpleCData _ctypes.Array _ctypes.Structure
"""
_DESCRIPTORS = """
    builtins.member_descriptor builtins.getset_descriptor builtins.method_descriptor
    builtins.wrapper_descriptor builtins.classmethod_descriptor
"""
_VIEWS = "builtins.list builtins.tuple builtins.dict_keys builtins.dict_values builtins.dict_items"

# By package and class name, so that no library need be imported. Each covers subclasses too.
_DESCRIBERS: dict[str, Describer] = {
    **dict.fromkeys(_NO_PART.split(), _nothing),
    **dict.fromkeys(_GENERATORS.split(), _generator),
    **dict.fromkeys(_FILES.split(), _file),
    **dict.fromkeys(_BUFFERS.split(), arrays.describe_buffer),
    **dict.fromkeys(_DESCRIPTORS.split(), _by("__name__")),
    "builtins.type": code.describe_class,
    "builtins.function": code.describe_function,
    "builtins.code": code.describe_code,
    "builtins.module": code.describe_module,
    "builtins.builtin_function_or_method": code.describe_builtin,
    "builtins.method": _by("__func__", "__self__"),
    "builtins.method-wrapper": _by("__name__", "__self__"),
    "builtins.staticmethod": _by("__func__"),
    "builtins.classmethod": _by("__func__"),
    "builtins.property": _by("fget", "fset", "fdel"),
    "builtins.mappingproxy": _mapping,
    "functools.cached_property": _by("func"),
    "functools._lru_cache_wrapper": _by("__wrapped__"),
    "weakref.ReferenceType": _reference,
    "_thread._local": _by("__dict__"),
    "os._Environ": _environment,
    "posix.DirEntry": _by("path"),
    "concurrent.Executor": _pool,
    "multiprocessing.Pool": _pool,
    "multiprocessing.SynchronizedBase": _shared_value,
    "multiprocessing.BaseProxy": _refuse,
    "multiprocessing._ConnectionBase": _refuse,
    "ctypes.CDLL": _native_library,
    "_ctypes.CFuncPtr": _by("__name__"),
    "h5py.HLObject": _hdf5,
    "numpy.ndarray": arrays.describe_array,
    "numpy.generic": arrays.describe_scalar,
    "torch.Tensor": arrays.describe_tensor,
    "pyarrow.Table": arrays.describe_arrow,
    "pyarrow.Array": arrays.describe_arrow,
    "pyarrow.ChunkedArray": arrays.describe_arrow,
    "datasets.Dataset": arrays.describe_hugging_face_dataset,
    "datasets.InMemoryTable": arrays.describe_hugging_face_table,
    "shmtensor.Unimported": code.describe_unimported,
    "shmtensor.Client": _client,
    "shmtensor.Lease": _lease,
    "shmtensor.PackedList": _shared_list,
    "shmtensor.CachedDataset": _cached_dataset,
    "shmtensor.SharedCache": _refuse,
    "shmtensor.Queue": _refuse,
    "shmtensor.Follower": _refuse,
}


def describer_for(cls: type) -> Describer:
    if cls is dict:
        return _mapping
    if f"{cls.__module__}.{cls.__name__}" in _VIEWS.split():
        return _sequence
    if hasattr(cls, _HOOK):
        return _hooked
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        describer = _DESCRIBERS.get(f"{package}.{base.__name__}")
        if describer is not None and libraries.is_library(package):
            return describer
    # A library knows best which attributes of its own classes are only caches and handles.
    methods = ("__reduce_ex__", "__reduce__", "__getstate__")
    has_recipe = any(getattr(cls, name) is not getattr(object, name) for name in methods)
    if has_recipe and libraries.is_library(cls.__module__) and not issubclass(cls, dict):
        return _pickled
    return _instance(cls)

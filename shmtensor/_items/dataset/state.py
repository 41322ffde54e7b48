"""What a dataset is made of: the places where it keeps a value, and the things changed in place.

We follow attributes and containers, and the closures and named globals of the user's functions.
"""

import dis
import functools
import itertools
import os
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmtensor._identity import libraries, objects
from shmtensor._items.dataset import rows, summaries
from shmtensor._items.dataset.contents import ATOMS, MACHINERY
from shmtensor._tree.node_types import imported
from shmtensor._units import KIB

ABSENT: Any = object()  # the value of an attribute that is not there

_MOST_THINGS = 4096  # that we watch one by one, from the dataset outwards. The rest are summed.
_MOST_ITEMS = 1024  # of a container whose items we look into
_MOST_NAMES = 16  # of a dict whose items we take for settings, and watch one by one
_LEAST_SUMMED = 64 * KIB  # of an array whose rows we check as they are read
_ENTROPY = frozenset(["urandom", "getrandom", "SystemRandom", "secrets", "uuid4"])
_SEEDERS = frozenset(["default_rng", "RandomState", "Random", "SeedSequence", "PCG64", "seed"])

Path = tuple[Any, ...]


class Whereabouts(NamedTuple):
    """The way to a value: from the dataset, and from the nearest object that owns it."""

    path: Path
    owner: Any
    owned_path: Path

    def then(self, step: object) -> "Whereabouts":
        return Whereabouts((*self.path, step), self.owner, (*self.owned_path, step))


class Attributes:
    """The attributes of a class, a cell or an object with `__slots__`, as the items of a dict."""

    def __init__(self, thing: object) -> None:
        self._thing = thing

    def get(self, name: str, default: object) -> Any:
        if isinstance(self._thing, type):
            return vars(self._thing).get(name, default)
        try:
            return getattr(self._thing, name)
        except (AttributeError, ValueError):  # an empty cell raises the second
            return default

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._thing, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._thing, name)


@dataclass(slots=True)
class Spot:
    """An attribute, a variable or an item of a small dict, and the value that we last saw there."""

    where: Whereabouts
    table: Any
    key: Any
    seen: Any

    def now(self) -> Any:
        return self.table.get(self.key, ABSENT)

    def put(self, value: object) -> None:
        if value is not ABSENT:
            self.table[self.key] = value
        elif self.now() is not ABSENT:
            del self.table[self.key]


class Filling:
    """The contents of a container or an array, as we last saw them."""

    def __init__(
        self,
        where: Whereabouts,
        thing: Any,
        place: Spot | None,
        watched: set[object],
        is_entered: bool = True,
    ) -> None:
        """A container's items are among the ids in `watched` if it `is_entered`."""
        self.where = where.then(...)
        self.thing = thing
        self.place = place  # that holds the thing
        self._watched = watched
        self._is_entered = is_entered
        self.look()

    def look(self) -> None:
        thing = self.thing
        self.seen: Any = _copy(thing) if self._is_container() else summaries.summary(thing)
        self._glanced = summaries.glance(thing)
        self.sums = self._make_sums()

    def _make_sums(self) -> rows.RowSums | rows.WholeSum | None:
        thing = self.thing
        if self._is_container():
            if self._is_entered:
                return None
            items = thing.values() if isinstance(thing, dict) else thing
            if not rows.RecordSums.suits(items):
                return None
            return rows.RecordSums(thing if type(thing) is list else list(items), self._watched)
        if rows.RowSums.suits(thing):
            if thing.dtype == object and rows.RecordSums.suits(thing.ravel("K")):
                return rows.RecordSums(thing, self._watched)
            if thing.nbytes > _LEAST_SUMMED:
                return rows.RowSums(thing)
        return rows.WholeSum(thing) if rows.WholeSum.suits(thing) else None

    def sum_rows_if_a_column(self, samples: int) -> None:
        """Give `sums` to a small array too, if it is long enough to have a row for each sample."""
        if self.sums is None and rows.RowSums.suits(self.thing) and len(self.thing) >= samples:
            self.sums = rows.RowSums(self.thing)

    def _is_container(self) -> bool:
        return isinstance(self.thing, list | tuple | dict | set | deque)

    @property
    def cost(self) -> float:
        """About how many seconds a thorough `has_changed` takes."""
        if isinstance(self.thing, np.ndarray) and self.thing.flags.writeable:
            return 2e-6 + min(self.thing.nbytes, summaries.MOST_HASHED) * 5e-10
        if isinstance(self.thing, list):
            return 5e-7 + len(self.thing) * 1e-9
        return 5e-7 + len(self.thing) * 3e-8 if self._is_container() else 1e-5

    def has_other_items(self, indices: list[int]) -> bool:
        if not isinstance(self.thing, list):
            return False
        length = min(len(self.thing), len(self.seen))
        return any(self.thing[n] is not self.seen[n] for n in indices if -length <= n < length)

    def has_changed(self, is_thorough: bool) -> bool:
        if not is_thorough:
            return not are_equal(summaries.glance(self.thing), self._glanced)
        # `==` passes over the items that are the very same objects. In a list it does not even
        # touch their refcounts, so a forked worker copies none of their pages.
        return not are_equal(
            self.thing if self._is_container() else summaries.summary(self.thing), self.seen
        )


def _copy(container: Any) -> Any:
    return container if isinstance(container, tuple) else container.copy()


def are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:  # they hold arrays, which are not the same objects
        return False


def is_generator(thing: object) -> bool:
    kinds = imported("numpy.random", "Generator", "RandomState") + imported("torch", "Generator")
    return isinstance(thing, (random.Random, *kinds))


class Inventory:
    """One walk through a dataset."""

    def __init__(self, dataset: object) -> None:
        self.places: list[Spot] = []
        self.fillings: list[Filling] = []
        self.tables: list[tuple[Whereabouts, dict[Any, Any], set[Any]]] = []  # may gain keys
        self.generators: list[Any] = []
        self.takes_entropy = False  # whether its code asks the system for random numbers
        self._waiting: deque[tuple[Whereabouts, Any, Spot | None]] = deque()
        self._unentered: list[tuple[Whereabouts, Any, Spot | None]] = []
        self._visited: set[object] = set()
        self._meet(Whereabouts((), None, ()), dataset, None)
        for _ in range(_MOST_THINGS):
            if not self._waiting:
                break
            self._enter(*self._waiting.popleft())
        if self._waiting:
            rest = [thing for _, thing, _ in self._waiting]
            self._unentered.append((Whereabouts(("the rest",), None, ("the rest",)), rest, None))
        self._waiting.clear()
        # These come last, since their sums leave out whatever else we have met.
        self.fillings += [Filling(*each, self._visited, False) for each in self._unentered]
        self._unentered.clear()

    def _add_filling(self, where: Whereabouts, thing: Any, place: Spot | None) -> None:
        if isinstance(thing, np.ndarray) and thing.dtype == object:
            self._unentered.append((where, thing, place))
        else:
            self.fillings.append(Filling(where, thing, place, self._visited))

    def _meet(self, where: Whereabouts, thing: object, place: Spot | None) -> None:
        if type(thing) not in ATOMS and thing is not ABSENT and id(thing) not in self._visited:
            self._visited.add(id(thing))
            self._waiting.append((where, thing, place))

    def _add_place(self, where: Whereabouts, table: Any, key: object) -> None:
        place = Spot(where, table, key, table.get(key, ABSENT))
        self.places.append(place)
        self._meet(where, place.seen, place)

    def _add_table(self, where: Whereabouts, table: dict[Any, Any]) -> None:
        self.tables.append((where, table, set(table)))
        for key in list(table):
            self._add_place(where.then(key), table, key)

    def _enter(self, where: Whereabouts, thing: Any, place: Spot | None) -> None:
        if isinstance(thing, types.ModuleType):
            is_global = place is not None and place.table.get("__builtins__", None) is not None
            if _is_users_module(thing) and not is_global:  # as in `self.config = config`
                names = [name for name in vars(thing) if not name.startswith("__")]
                self._enter_scope(where, vars(thing), sorted(names), [])
            return
        if is_generator(thing):
            self.generators.append(thing)
            self.takes_entropy |= isinstance(thing, random.SystemRandom)
            return
        if isinstance(thing, dict) and _holds_settings(thing):
            self._add_table(where, thing)
        elif isinstance(thing, list | tuple | dict | set | deque):
            self._enter_container(where, thing, place)
        elif isinstance(
            thing, (np.ndarray, bytearray, *summaries.C_VALUES, *imported("torch", "Tensor"))
        ):
            if (
                not isinstance(thing, np.ndarray)
                or thing.flags.writeable
                or summaries.shows_a_file(thing)
            ):
                self._add_filling(where, thing, place)
            elif isinstance(thing.base, np.memmap) or _owns_its_memory(thing.base):
                self._meet(where.then("base"), thing.base, None)  # it may be edited under the view
            return
        elif summaries.is_frame(thing):
            self._enter_frame(where, thing, place)
        elif summaries.is_image(thing):
            self._add_filling(where, thing, place)
            self._enter_object(where, thing)
        elif isinstance(thing, types.FunctionType):
            self._enter_function(Whereabouts(where.path, thing, ()), thing)
            return
        elif isinstance(thing, type):
            self._enter_class(Whereabouts(where.path, thing, ()), thing)
            return
        else:
            self._enter_object(where, thing)
        if type(thing).__module__ != "builtins" and isinstance(thing, list | dict):
            self._enter_object(where.then("__dict__"), thing)

    def _enter_container(self, where: Whereabouts, thing: Any, place: Spot | None) -> None:
        if len(thing) > _MOST_ITEMS:
            self._unentered.append((where, thing, place))
            return
        if not isinstance(thing, tuple):
            self._add_filling(where, thing, place)
        if not isinstance(thing, set):
            for key, item in list(thing.items() if isinstance(thing, dict) else enumerate(thing)):
                if type(item) not in ATOMS:
                    self._meet(where.then(key), item, None)

    def _enter_frame(self, where: Whereabouts, frame: Any, place: Spot | None) -> None:
        self._add_filling(where, frame, place)
        for number, store in enumerate(summaries.stores_of(frame)):
            if isinstance(store, np.ndarray):  # which has the frame's rows as its columns
                self._add_filling(where.then(f"store {number}"), store.T, None)
        self._enter_object(where, frame)

    def _enter_object(self, where: Whereabouts, thing: Any) -> None:
        kind = type(thing)
        module = str(kind.__module__)
        package = module.partition(".")[0]
        if module == "multiprocessing.sharedctypes":
            self._meet(where.then("value"), thing.get_obj(), None)
        if package in MACHINERY:
            return
        for name in _WRAPPED.get(kind, ()):
            self._meet(where.then(name), getattr(thing, name), None)
        if kind.__weakrefoffset__ and kind not in _WRAPPED:
            where = Whereabouts(where.path, thing, ())
        if kind.__dictoffset__ and type(vars(thing)) is dict:
            self._add_table(where, vars(thing))
        for slot in objects.slots_of(kind):
            self._add_place(where.then(slot.__name__), Attributes(thing), slot.__name__)
        self._meet(where.then("__class__"), kind, None)

    def _enter_class(self, where: Whereabouts, kind: type) -> None:
        module = sys.modules.get(kind.__module__)
        is_built_in = kind.__module__ in sys.builtin_module_names
        if is_built_in or libraries.is_library_file(getattr(module, "__file__", None) or ""):
            return
        for name, member in list(vars(kind).items()):
            if name == "__init__":
                continue  # it has had its effect
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_")):
                self._add_place(where.then(name), Attributes(kind), name)
        for number, base in enumerate(kind.__bases__):
            self._meet(where.then(f"base {number}"), base, None)

    def _enter_function(self, where: Whereabouts, function: types.FunctionType) -> None:
        code = function.__code__
        if libraries.is_library_file(code.co_filename):
            return
        names, takes_entropy = _read_code(code)
        self.takes_entropy |= takes_entropy
        # IPython's autoreload gives a function new code, and leaves the function where it is.
        self.places.append(Spot(where.then("__code__"), Attributes(function), "__code__", code))
        self._meet(where.then("__defaults__"), function.__defaults__, None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._visited:
                self._visited.add(id(cell))
                self._add_place(where.then(name), Attributes(cell), "cell_contents")
        words = sorted({word for each in _nested(code) for word in each.co_names})
        self._enter_scope(where, function.__globals__, names, words)
        if "environ" in words or "getenv" in words:
            texts = {text for each in _nested(code) for text in each.co_consts if type(text) is str}
            # `os.environ` makes a new string for each look-up, so we watch the bytes behind it.
            variables = vars(os.environ)["_data"]
            for name in sorted(filter(str.isidentifier, texts)):
                self._add_place(where.then(f"${name}"), variables, name.encode())

    def _enter_scope(
        self, where: Whereabouts, scope: dict[str, Any], names: list[str], words: list[str]
    ) -> None:
        """Watch `names`, and the `words` in the user's modules among them, as in `config.SIZE`."""
        for name in names:
            if name not in scope:
                continue
            if (id(scope), name) not in self._visited:
                self._visited.add((id(scope), name))
                self._add_place(where.then(name), scope, name)
            module = scope[name]
            if _is_users_module(module) and (id(module), *words) not in self._visited:
                self._visited.add((id(module), *words))
                self._enter_scope(where.then(name), vars(module), words, words)


_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _owns_its_memory(thing: object) -> bool:
    return isinstance(thing, np.ndarray) and thing.flags.owndata


def _holds_settings(table: dict[Any, Any]) -> bool:
    """An empty dict is more likely to be filled with data, as one that remembers samples is."""
    return 0 < len(table) <= _MOST_NAMES and all(type(key) is str for key in table)


def _is_users_module(thing: object) -> bool:
    if not isinstance(thing, types.ModuleType):
        return False
    file = vars(thing).get("__file__")
    return isinstance(file, str) and not libraries.is_library_file(file)


@functools.lru_cache(1024)
def _read_code(code: types.CodeType) -> tuple[list[str], bool]:
    """The globals that it names, and whether it seems to make a generator with no seed."""
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    steps = [step for step in steps if step.opname not in ("PRECALL", "PUSH_NULL")]
    names = sorted({step.argval for step in steps if step.opname.endswith("_GLOBAL")})
    takes_entropy = False
    for step, following in itertools.pairwise(steps):
        if step.opcode in dis.hasname:
            is_bare_call = following.opname == "CALL" and following.arg == 0
            takes_entropy |= step.argval in _ENTROPY or (step.argval in _SEEDERS and is_bare_call)
    return names, takes_entropy


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def plain_contents(thing: Any) -> Any:
    """A C value as its bytes, and anything else as it is."""
    return bytes(thing) if isinstance(thing, summaries.C_VALUES) else thing

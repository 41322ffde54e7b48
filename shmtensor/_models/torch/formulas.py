"""Which attributes a module's own methods compute from its weights.

A tensor that was computed without gradients has no record of its origin, and tracing each forward
would slow it down. So this reads the methods' source. It follows local variables and calls of the
module's other methods, and finds nothing in code that has no source.
"""

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from shmtensor._models.torch import methods
from shmtensor._models.torch.methods import ClassMember

# What these give says nothing of a tensor's values.
_FORM = re.compile(
    r"shape|\w*size|n?dim|numel|nelement|nbytes|stride|dtype|device|len|requires_grad"
    r"|is_\w+|new(_\w+)?|\w+_like"
)
# These compute with their arguments' values. Another function may only look at the shape.
_ARITHMETIC = ("float", "abs", "min", "max", "sum")
_AS_ANOTHER = re.compile(r"to|\w+_as")  # methods that take only the form of their argument
_IN_PLACE = re.compile(r"[a-z]\w*_|append")
_UNREAD = (ast.Lambda, ast.comprehension)  # the latter counts through its variable
_EMPTY = re.compile(r"None|\{\}|[\w.]*[dD]ict\(\)")


class _Assignment(NamedTuple):
    """An assignment to `self.key` or, if `is_item`, to an item of it."""

    key: str
    value: ast.expr
    is_item: bool


class _Method(NamedTuple):
    stores: list[_Assignment]
    variables: dict[str, list[ast.expr]]  # all that is assigned to each local variable
    conditions: list[ast.If]
    results: list[ast.expr]
    unknown_calls: list[ast.Call]


def formulas_of(parts: Mapping[str, nn.Module]) -> dict[str, "Formulas"]:
    """By prefix, for the modules that have methods other than torch's."""
    members = {kind: methods.of_class(kind) for kind in set(map(type, parts.values()))}
    return {
        prefix: Formulas(module, members[type(module)])
        for prefix, module in parts.items()
        if members[type(module)]
    }


class Formulas:
    """What the methods of one module say."""

    def __init__(self, module: nn.Module, members: list[ClassMember]) -> None:
        self._module = module
        self._members = members

    def fixed_sources(self, key: str) -> set[str]:
        """The parameters from which the constructor computes an attribute, if nothing else does."""
        stores = self._stores(key)
        is_used = any(
            name != "__init__" and key in code.co_names for name, _, code in self._members
        )
        if not is_used or any(name != "__init__" for name, _, _ in stores):
            return set()
        return {
            name
            for _, method, store in stores
            for name in self._sources(store.value, method, set(method.unknown_calls))
        }

    def is_cache(self, key: str) -> bool:
        """Whether the attribute is computed from a parameter, and only while it is missing.

        A recurrent state or a stored activation is not, since it changes at each call.
        """
        if self._is_cached_property(key):
            return bool(self._returned(key, set()))
        stores = self._stores(key)
        first = [(method, store) for name, method, store in stores if name == "__init__"]
        later = [(method, store) for name, method, store in stores if name != "__init__"]
        return (
            all(_is_on_demand(store, method) for method, store in later)
            and any(self._sources(store.value, method) for method, store in later)
            and all(self._sources(store.value, method) for method, store in first)
        )

    def is_tested_for_absence(self, key: str) -> bool:
        """Whether an empty cache is one that the module lacks, and not None."""
        return self._is_cached_property(key) or any(
            isinstance(node, ast.Call) and ast.unparse(node) == f"hasattr(self, {key!r})"
            for _, method, _ in self._stores(key)
            for condition in method.conditions
            for node in ast.walk(condition.test)
            if f"self.{key} is" not in ast.unparse(condition.test)
        )

    def has_items_assigned(self, key: str) -> bool:
        return any(store.is_item for _, _, store in self._stores(key))

    def memoized(self) -> list[Any]:
        """The methods under `functools.cache` whose results come from a parameter."""
        return [
            layer
            for name, layers, _ in self._members
            for layer in layers
            if hasattr(type(layer), "cache_clear") and self._returned(name, set())
        ]

    def _is_cached_property(self, key: str) -> bool:
        values = (layers[0] for name, layers, _ in self._members if name == key)
        return any(isinstance(value, functools.cached_property) for value in values)

    def _stores(self, key: str) -> list[tuple[str, _Method, _Assignment]]:
        """Each assignment that fills the attribute, with its method's name and its method."""
        naming = [(name, _parsed(code)) for name, _, code in self._members if key in code.co_names]
        return [
            (name, method, store)
            for name, method in naming
            for store in method.stores
            if store.key == key
        ]

    def _returned(self, name: str, seen: set[object]) -> set[str]:
        code = {each.name: each.code for each in self._members}.get(name)
        if code is None or code in seen:
            return set()
        seen.add(code)
        method = _parsed(code)
        return {found for each in method.results for found in self._sources(each, method, seen)}

    def _sources(self, node: ast.AST, method: _Method, seen: set[object] | None = None) -> set[str]:
        """The parameters whose values go into an expression, outside the parts that are `seen`."""
        seen = set() if seen is None else seen
        callee = node.func if isinstance(node, ast.Call) else node
        last_step = getattr(callee, "attr", "") or (callee is not node and ast.unparse(callee))
        if node in seen or isinstance(node, _UNREAD) or _FORM.fullmatch(last_step or ""):
            return set()
        seen.add(node)
        parts: list[ast.AST] = list(ast.iter_child_nodes(node))
        found = set()
        if isinstance(node, ast.Name):
            parts += method.variables.get(node.id, ())
        elif isinstance(node, ast.IfExp):
            parts.remove(node.test)
        elif isinstance(node, ast.Attribute):
            found = self._parameters(_path_of(node)) or self._returned(_key_of(node), seen)
        elif isinstance(node, ast.Call) and _AS_ANOTHER.fullmatch(getattr(callee, "attr", "")):
            parts = [callee]
        elif isinstance(node, ast.Call) and _key_of(callee):
            found = self._parameters(rf"{_path_of(callee)}\..*")
        return found.union(*(self._sources(part, method, seen) for part in parts))

    def _parameters(self, pattern: str) -> set[str]:
        named = self._module.named_parameters(remove_duplicate=False)
        return {name for name, _ in named if re.fullmatch(pattern, name)}


@functools.lru_cache(1024)
def _parsed(code: CodeType) -> _Method:
    method = _Method([], {}, [], [], [])
    try:
        tree = methods.syntax_tree(code)
    except Exception:  # it has no file, or that has changed since the import
        return method
    for node in ast.walk(tree):
        if isinstance(node, ast.If):
            method.conditions.append(node)
        elif isinstance(node, ast.Return) and node.value:
            method.results.append(node.value)
        elif isinstance(node, ast.Call) and _is_unknown(node):
            method.unknown_calls.append(node)
        for target, value in _assignments(node):
            holder = target.value if isinstance(target, ast.Subscript) else target
            if isinstance(holder, ast.Name):
                method.variables.setdefault(holder.id, []).append(value)
            elif _key_of(holder) and not _EMPTY.fullmatch(ast.unparse(value)):
                method.stores.append(_Assignment(_key_of(holder), value, holder is not target))
    return method


def _is_unknown(call: ast.Call) -> bool:
    """Whether it calls a function that need not read a tensor's values."""
    name = ast.unparse(call.func)
    is_function = "." not in name or ".init." in f".{name}"
    return is_function and name not in _ARITHMETIC


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            targets = getattr(target, "elts", [target])
            values = getattr(node.value, "elts", [])
            if len(values) != len(targets):
                values = [node.value] * len(targets)
            yield from zip(targets, values, strict=True)
    elif isinstance(node, ast.comprehension | ast.For):
        yield node.target, node.iter
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        is_on_an_attribute = bool(_key_of(node.func.value))
        if is_on_an_attribute and _IN_PLACE.fullmatch(node.func.attr):
            yield node.func.value, node


def _is_on_demand(store: _Assignment, method: _Method) -> bool:
    """Whether the method tests if the value is missing, and skips this assignment if it is not."""
    name = rf"(self\.{store.key}|getattr\(self, '{store.key}', None\))"
    exists = rf"hasattr\(self, '{store.key}'\)"
    missing = rf"\bnot in {name}\b" if store.is_item else rf"{name} is None|not {exists}"
    present = rf"\bin {name}\b" if store.is_item else rf"{name} is not None|{exists}"
    for condition in method.conditions:
        test = ast.unparse(condition.test)
        is_in_body = any(store.value in ast.walk(each) for each in condition.body)
        if re.search(missing, test):
            is_skipped = is_in_body
        else:
            is_in_else = any(store.value in ast.walk(each) for each in condition.orelse)
            is_past_a_return = not is_in_body and isinstance(condition.body[-1], ast.Return)
            is_skipped = bool(re.search(present, test)) and (is_in_else or is_past_a_return)
        if is_skipped:
            return True
    return False


def _key_of(node: ast.AST) -> str:
    """The name in `self.name`. Empty for any other expression."""
    is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
    return getattr(node, "attr", "") if is_own else ""


def _path_of(node: ast.AST) -> str:
    """A pattern for the dotted name. A constructor's `encoder` counts as `self.encoder`."""
    if isinstance(node, ast.Subscript):
        return rf"{_path_of(node.value)}\.\w+"
    if isinstance(node, ast.Attribute):
        return _key_of(node) or rf"{_path_of(node.value)}\.{node.attr}"
    return getattr(node, "id", "-")

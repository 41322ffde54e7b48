"""What a piece of compiled code refers to, found without running it."""

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_FILLERS = ("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL")

_WRITES_RECEIVER = {"write_text", "write_bytes", "touch", "mkdir"}
_WRITES_ARGUMENT = {"makedirs", "save", "savez", "savetxt", "save_file", "to_csv", "FileHandler"}
_WRITERS = _WRITES_RECEIVER | _WRITES_ARGUMENT | {"open"}
_BUILDS_PATH = {"Path", "join", "joinpath", "str", "format"}
_WRITE_MODES = {mode + form for mode in "wax" for form in ("", "b", "t")} | {"O_WRONLY"}

Span = tuple[tuple[int, int], tuple[int, int]]


@dataclass(frozen=True)
class Reference:
    """A global or a variable of an outer function, and the steps that follow, as in `a.b["c"]`."""

    is_global: bool
    name: str
    steps: tuple[tuple[str, str], ...]  # each is (".", attribute) or ("[", key)
    is_counted: bool  # in a statement such as `n += 1` or `calls["a"] += 1`


@dataclass
class Facts:
    """About some code and all that is nested in it. A word is a name or a string constant."""

    references: dict[Reference, None] = field(default_factory=dict)  # an ordered set
    imports: list[tuple[int, str, tuple[str, ...]]] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # words, other than where `written` has them
    written: set[str] = field(default_factory=set)  # words that name a file to be written
    pairs: set[tuple[str, str]] = field(default_factory=set)  # ("a", "b") for each `a.b`
    strings: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> Facts:
    facts = Facts()
    pending = [code]
    while pending:
        each = pending.pop()
        pending += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        _add(facts, [one for one in dis.get_instructions(each) if one.opname not in _FILLERS])
    return facts


def _add(facts: Facts, program: list[dis.Instruction]) -> None:
    writing = _naming_outputs(program)
    for index, instruction in enumerate(program):
        operation = instruction.opname
        if operation in _GLOBALS or operation in _CELLS:
            facts.references[_reference(program, index)] = None
        elif operation == "IMPORT_NAME":
            level = program[index - 2].argval
            facts.imports.append((level, instruction.argval, program[index - 1].argval or ()))
        elif operation in _ATTRIBUTES:
            facts.pairs.update((word, instruction.argval) for word in _words(program[index - 1]))
        if operation in _CONSTANTS:
            facts.strings.update(_words(instruction))
        (facts.written if index in writing else facts.used).update(_words(instruction))


def _words(instruction: dis.Instruction) -> Iterator[str]:
    if "LOAD_" not in instruction.opname and instruction.opname not in ("IMPORT_FROM", *_CONSTANTS):
        return
    pending = [instruction.argval]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, bytes):
            yield value.decode(errors="surrogateescape")
        elif isinstance(value, tuple | frozenset):
            pending += value


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _reference(program: list[dis.Instruction], start: int) -> Reference:
    steps = []
    index = start + 1
    while index + 1 < len(program):
        instruction = program[index]
        is_text = instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)
        if instruction.opname in _ATTRIBUTES:
            steps.append((".", instruction.argval))
            index += 1
        elif is_text and _is_subscript(program[index + 1]):
            steps.append(("[", instruction.argval))
            index += 2
        else:
            break
    first = program[start]
    is_counted = not steps and _is_counting(first.argval, program[index : index + 9])
    return Reference(first.opname in _GLOBALS, first.argval, tuple(steps), is_counted)


def _is_counting(name: str, following: list[dis.Instruction]) -> bool:
    shape = ["CONSTANT" if each.opname in _CONSTANTS else each.opname for each in following]
    if shape[:2] == ["CONSTANT", "BINARY_OP"] and shape[2:3] in (["STORE_GLOBAL"], ["STORE_DEREF"]):
        return bool(following[2].argval == name)
    return shape[:3] == ["CONSTANT", "COPY", "COPY"] and shape[-1] == "STORE_SUBSCR"


def _span(instruction: dis.Instruction) -> Span | None:
    """Where in the source the expression stands that this instruction completes."""
    line, end_line, column, end_column = instruction.positions or (None,) * 4
    if line is None or end_line is None or column is None or end_column is None:
        return None
    return (line, column), (end_line, end_column)


def _operands(program: list[dis.Instruction], end: int) -> range:
    """The instructions that compute the parts of the expression that ends at `end`."""
    whole = _span(program[end])
    start = end
    while whole and start:
        part = _span(program[start - 1])
        if part is None or part[0] < whole[0] or part[1] > whole[1]:
            break
        start -= 1
    return range(start, end)


def _callee(program: list[dis.Instruction], call: int) -> int | None:
    """The instruction that loads what is called: the last that starts where the call does."""
    whole = _span(program[call])
    for index in reversed(_operands(program, call)):
        part = _span(program[index])
        is_name = program[index].opname in _ATTRIBUTES + _GLOBALS
        if is_name and whole and part and part[0] == whole[0]:
            return index
    return None


def _naming_outputs(program: list[dis.Instruction]) -> set[int]:
    """The instructions that only serve to say which file to write, as `log` in `open(log, "a")`."""
    if not any(isinstance(each.argval, str) and each.argval in _WRITERS for each in program):
        return set()
    writing: set[int] = set()
    decided: set[int] = set()  # by an inner call, which comes earlier
    for index, instruction in enumerate(program):
        if instruction.opname not in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            continue
        callee = _callee(program, index)
        name = None if callee is None else program[callee].argval
        if name in _BUILDS_PATH:
            continue
        operands = _operands(program, index)
        if callee is None:
            targets = range(0)
        elif name == "open":
            words = {word for each in operands for word in _words(program[each])}
            targets = operands if words & _WRITE_MODES else range(0)
        elif name in _WRITES_RECEIVER:
            targets = range(operands.start, callee)
        else:
            targets = range(callee + 1, index) if name in _WRITES_ARGUMENT else range(0)
        writing.update(set(targets) - decided)
        decided.update(operands)
    return writing

"""What programs rely on. A line of surface.txt is never changed or removed, only added."""

import dataclasses
import inspect
import pydoc
import re
from pathlib import Path

import typer.main

import shmtensor
from shmtensor_ctl import cli
from shmtensord.net import handlers
from shmtensord.service.settings import PRELOAD_KEYS, SETTINGS

PINNED = Path(__file__).with_name("surface.txt")
PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__len__", "__getitem__")
INTERNAL = ("Client.connection", "Watch.next")


def of_function(name, function):
    """One line per argument, so that a new optional one changes no line."""
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = f"{position}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({place}{parameter.replace(annotation=parameter.empty)})"


def of_class(name, cls):
    if issubclass(cls, Exception):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-2])
        return
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
        return
    if name.startswith("data."):
        yield from of_function(name, cls.__init__)
    yield from (f"{name}.{field}" for field in vars(cls).get("__annotations__", ()))
    ours = [each for each in cls.__mro__ if each.__module__.startswith("shmtensor")]
    for member in sorted({member for each in ours for member in vars(each)}):
        label, value = f"{name}.{member}", getattr(cls, member, None)
        if member in PROTOCOLS or not (member.startswith("_") or label in INTERNAL):
            is_method = callable(value) and member not in PROTOCOLS
            yield from of_function(label, value) if is_method else [label]


def of_command(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {word}", inner)


def surface():
    public = {name: getattr(shmtensor, name) for name in shmtensor.__all__}
    for module in ("data", "distributed", "hf"):
        found = getattr(shmtensor, module)
        public |= {f"{module}.{name}": getattr(found, name) for name in found.__all__}
    for name, value in public.items():
        yield from (of_class if inspect.isclass(value) else of_function)(name, value)
    yield from of_command("shmtensor-ctl", typer.main.get_command(cli.app))
    yield from (f"shmtensord op {op}" for op in handlers.BY_OP)
    yield from (f"shmtensord setting {key}" for key in SETTINGS)
    yield from (f"shmtensord preload {key}" for key in PRELOAD_KEYS)


def test_the_public_surface_is_the_pinned_one():
    pinned = set(PINNED.read_text().splitlines())
    # A line such as "Client.get(wait=)" pins an option, and not the spelling of its default.
    without_default = {line: re.sub(r"=.*\)$", "=)", line) for line in surface()}
    now = {short if short in pinned else line for line, short in without_default.items()}
    assert sorted(pinned - now) == [], "programs that use these would break"
    assert sorted(now - pinned) == [], f"add these to {PINNED.name}"


def test_the_pinned_attributes_are_there(daemon, client):
    entry = client.put("w", 1)
    assert (client.address, client.lease("w").entry.created) == (daemon.address, entry.created)


def test_help_shows_and_explains_each_option():
    for method in (shmtensor.Client.get, shmtensor.Client.put):
        text = pydoc.render_doc(method, renderer=pydoc.plaintext)
        options = [line for line in PINNED.read_text().splitlines() if line.endswith("=)")]
        names = re.findall(rf"Client\.{method.__name__}\((\w+)=", " ".join(options))
        assert len(names) >= 7
        for name in names:  # once in the signature, and once in the text
            assert len(re.findall(rf"\b{name}: ", text)) == 2, name

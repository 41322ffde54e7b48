"""What a walk over some objects learns besides their digests."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shmtensor._identity import libraries

# A description is a series of facts, as bytes, and of labelled parts that have descriptions too.
# A label is how the part is reached: ".attribute", "variable", "['key']", or "" for no name.
Description = Iterator[bytes | tuple[str, Any]]


class Underivable(Exception):
    """No identity can be derived. The text names the attribute in the way."""


def fact(*values: object) -> bytes:
    return ascii(values).encode()


@dataclass
class Findings:
    # Strings, by the name of the nearest attribute or variable. A constant is its own holder.
    strings: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    constants: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)  # these three are as in `bytecode.Facts`
    written: set[str] = field(default_factory=set)
    pairs: set[tuple[str, str]] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)
    has_code: bool = False
    label: str = ""  # of the part that is being described
    generators: list[tuple[str, bytes]] = field(default_factory=list)  # labels and states
    clients: list[Any] = field(default_factory=list)
    client_names: set[str] = field(default_factory=set)
    sources: dict[str, Any] = field(default_factory=dict)  # modules that are not yet imported

    def library(self, module_name: str, *names: object) -> bytes:
        """The fact that stands for something in a library: its name and the release."""
        top = module_name.partition(".")[0]
        self.libraries.add(top)
        return fact(module_name, *names, libraries.release(top))

"""What a process below `shmtensor-ctl run` says of its weights, and how others ask for that."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from shmtensor._wire.commands import Command, Count, Text
from shmtensor._wire.replies import Reply

MAX_REASONS = 32


class ReportWeights(Command[Reply]):
    """Say how this process's weights stand. The daemon remembers that until it hangs up."""

    op = "report_weights"
    repeatable = True
    serial: Count  # of two reports that overtake each other, the higher one counts
    shared_bytes: Count
    private_bytes: Count
    reasons: Annotated[dict[Text, Count], Meta(max_length=MAX_REASONS)]
    fallbacks: Count  # since the process began


@dataclass(frozen=True)
class ProcessWeights:
    """One process's last report. `reasons` has the bytes that are in no entry, by the reason."""

    pid: int | None
    command: str
    label: str | None
    hostname: str
    shared_bytes: int
    private_bytes: int
    reasons: dict[str, int]
    fallbacks: int


class WeightsListing(Reply):
    processes: list[ProcessWeights]


class ListWeights(Command[WeightsListing]):
    """Ask for the reports of this user's processes. An admin gets everyone's."""

    op = "list_weights"
    repeatable = True

"""Hearing how much of its weights each process shares, and reporting on that."""

from shmtensor._wire.replies import Reply
from shmtensor._wire.weight_reports import ListWeights, ReportWeights, WeightsListing
from shmtensord.net.context import Context
from shmtensord.net.request import Incoming


def report(context: Context, request: Incoming, command: ReportWeights) -> Reply:
    context.weight_reports.note(request.peer, command)
    return Reply()


def list_reports(context: Context, request: Incoming, command: ListWeights) -> WeightsListing:
    return WeightsListing(context.weight_reports.seen_by(request.peer))

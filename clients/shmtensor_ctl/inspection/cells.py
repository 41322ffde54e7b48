"""A report's facts as the cells of tables, the same for the terminal and the page."""

import re
from collections.abc import Sequence

from shmtensor._units import format_size
from shmtensor_ctl.inspection.report import FileSize, Node, Report
from shmtensor_ctl.output import to_json
from shmtensor_ctl.tables import Table

# The parts of a class's name that say nothing about it, in TorchScript and in torch.nn.
_BOILERPLATE = re.compile(r"__torch__\.|___torch_mangle_\d+\.|torch\.nn\.modules\.\w+\.")

NODE_HEADERS = ("NAME", ">SIZE", "SHARE", "DTYPE", "SHAPE", "STRIDES", "")


def summary(report: Report) -> Table:
    rows: list[Sequence[str]] = [
        ("source", report.source),
        ("format", report.format),
        ("size", f"{format_size(report.nbytes)} in {report.num_tensors} tensors"),
    ]
    rows += [("warning", warning) for warning in report.warnings]
    return Table(None, rows)


def metadata(report: Report) -> Table:
    pairs = report.metadata.items()
    rows = [(key, text if isinstance(text, str) else to_json(text)) for key, text in pairs]
    return Table(None, rows)


def memory(report: Report) -> Table:
    rows = [
        (
            at.dtype,
            at.device,
            str(at.num_storages),
            format_size(at.nbytes),
            share(at.nbytes, report),
        )
        for at in report.memory
    ]
    return Table(("DTYPE", "DEVICE", ">STORAGES", ">SIZE", ">SHARE"), rows)


def files(found: list[FileSize]) -> Table:
    rows = [(file.name, format_size(file.nbytes), format_size(file.stored_bytes)) for file in found]
    return Table(("NAME", ">SIZE", ">STORED"), rows)


def share(nbytes: int, report: Report) -> str:
    """These bytes as a percentage of all the report's."""
    return f"{nbytes / max(report.nbytes, 1):.1%}"


def name(node: Node) -> str:
    """A node's label. A tensor shows its whole dotted key, so that a search finds it."""
    return (node.tensor.name if node.tensor else node.name) or "(root)"


def size(node: Node) -> str:
    """A tensor's whole size, even if it is tied, or the bytes under a container."""
    return "" if node.value else format_size(node.tensor.nbytes if node.tensor else node.nbytes)


def details(node: Node) -> tuple[str, str, str, str]:
    """The dtype, the shape, the strides, and whatever else there is to say."""
    tensor = node.tensor
    if not tensor:
        note = f"= {node.value}" if node.value else _BOILERPLATE.sub("", node.kind or "")
        return "", "", "", note
    notes = [f"on {tensor.device}"] if tensor.device != "cpu" else []
    if tensor.tied_to is not None:
        notes.append(f"tied to {tensor.tied_to}")
    elif tensor.offset or (node.nbytes < tensor.nbytes and tensor.device != "meta"):
        notes.append(f"at byte {tensor.offset:,} of storage {tensor.storage}")
    return tensor.dtype, str(list(tensor.shape)), str(list(tensor.strides)), ", ".join(notes)


def top_level(root: Node) -> list[Node]:
    """The nodes that a tree is shown from. A plain container at the root gets no row."""
    return root.children if root.children and not root.kind else [root]

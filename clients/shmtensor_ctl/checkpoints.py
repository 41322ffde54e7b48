"""The commands for checkpoints: load, export and inspect.

The code that reads checkpoints needs NumPy. It is imported inside the commands that use it, so that
every other command starts without NumPy.
"""

import importlib
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import shmtensor
from shmtensor._checkpoints.options import LoadOptions
from shmtensor._entries.terms import terms_of
from shmtensor._os.terminal import printable
from shmtensor._units import format_size, parse_size
from shmtensor_ctl.arguments import (
    Evictable,
    IdleTtl,
    IfVersion,
    Json,
    Keep,
    Metadata,
    Name,
    Owner,
    Readers,
    StrategyChoice,
    Version,
    daemon_of,
    pairs,
)
from shmtensor_ctl.output import print_json


class FormatChoice(StrEnum):
    SAFETENSORS = "safetensors"
    TORCH = "torch"


def _option(metavar: str, help: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **settings)


Variant = Annotated[str | None, _option("V", "The variant in a folder, such as fp16.")]
Revision = Annotated[str | None, _option("R", "A model id's branch, tag or commit.")]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", help="Import this first, to allow its classes: torchao, say."
    ),
]


def _import(modules: list[str] | None) -> None:
    """Import the modules of `--import`, so that the tensor classes that they define are allowed."""
    for module in modules or ():
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise typer.BadParameter(str(error), param_hint="--import") from None


def load(
    context: typer.Context,
    name: Name,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A file, a folder or a Hugging Face model id.")
    ],
    dtype: Annotated[str | None, _option("D", "Cast floats to this, such as bfloat16.")] = None,
    device: Annotated[str | None, _option("cuda:N", "Keep it on this GPU.")] = None,
    subtree: Annotated[
        list[str] | None, _option("KEY", "Load this part alone. Repeat it to go deeper.")
    ] = None,
    strip_prefix: Annotated[
        list[str] | None, _option("PREFIX", "Take this off the keys. May be repeated.")
    ] = None,
    variant: Variant = None,
    revision: Revision = None,
    num_ranks: Annotated[int | None, _option("N", "How many ranks saved it.", min=1)] = None,
    metadata: Metadata = None,
    strategy: Annotated[
        StrategyChoice | None,
        typer.Option(help="The kind of memory. Default: the daemon's, or on a GPU cuda_vmm."),
    ] = None,
    if_version: IfVersion = None,
    readers: Readers = None,
    idle_ttl: IdleTtl = None,
    evictable: Evictable = False,
    keep: Keep = None,
    progress: Annotated[
        bool | None, typer.Option(help="By default, long loads show a bar on a terminal.")
    ] = None,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Publish a checkpoint."""
    from shmtensor._checkpoints import loader

    _import(imports)
    options = LoadOptions(dtype, subtree, strip_prefix, variant, revision, num_ranks, progress)
    kind: Any = strategy.value if strategy else None
    terms = terms_of(
        name, pairs(metadata), kind, device, if_version, idle_ttl, evictable, readers, keep=keep
    )
    daemon = daemon_of(context)
    client = shmtensor.connect(daemon.address, timeout=daemon.timeout, label="shmtensor-ctl")
    entry, checkpoint = loader.load(client.connection, terms, source, options)
    for warning in checkpoint.warnings:
        print(f"shmtensor-ctl: {printable(warning)}", file=sys.stderr)
    if json:
        print_json(asdict(entry))
    else:
        size = f"{format_size(entry.nbytes)} in {entry.num_tensors} tensors"
        origin = f"{printable(checkpoint.source)} ({checkpoint.format})"
        print(f"Loaded {name} (version {entry.version}, {size}) from {origin}.")


def export(
    context: typer.Context,
    name: Name,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, or a folder.")],
    format: Annotated[
        FormatChoice | None,
        typer.Option(help="safetensors flattens the tree. Default: by the suffix and the tree."),
    ] = None,
    max_shard_size: Annotated[
        int | None, _option("SIZE", "Write shards and an index, as with 5GB.", parser=parse_size)
    ] = None,
    metadata: Metadata = None,
    version: Version = None,
    owner: Owner = None,
    imports: Imports = None,
) -> None:
    """Write an entry as safetensors, or as torch.save would."""
    added = pairs(metadata)
    client = daemon_of(context).with_entries().client()
    _import(imports)
    chosen = format.value if format else None
    options: dict[str, Any] = {"format": chosen, "max_shard_size": max_shard_size}
    client.export(name, path, metadata=added, version=version, owner=owner, **options)
    print(f"Exported {name} to {printable(path)}.")


def inspect(
    context: typer.Context,
    target: Annotated[
        str, typer.Argument(metavar="NAME_OR_FILE", help="An entry, or any source that load takes.")
    ],
    json: Json = False,
    html: Annotated[Path | None, _option("FILE", "Write one offline page.")] = None,
    depth: Annotated[int | None, _option("N", "Print this many levels of the tree.", min=1)] = None,
    entry: Annotated[
        bool, typer.Option("--entry", help="Mean the entry, though a file has its name.")
    ] = False,
    version: Version = None,
    variant: Variant = None,
    revision: Revision = None,
) -> None:
    """Show what an entry or a checkpoint holds. It reads no data and runs no code."""
    from shmtensor._checkpoints.contents import ReadRequest
    from shmtensor_ctl.inspection import page, report, targets, text

    if json and html:
        raise typer.BadParameter("choose one of --json and --html")
    if entry or version:
        checkpoint = targets.entry(daemon_of(context).with_entries().connection(), target, version)
    else:
        request = ReadRequest(variant=variant, revision=revision)
        checkpoint = targets.find(daemon_of(context), target, request)
    found = report.of(checkpoint)
    if json:
        print_json(asdict(found))
    elif html:
        page.write(found, html)
        print(f"Wrote {printable(str(html))}.")
    else:
        text.show(found, depth)

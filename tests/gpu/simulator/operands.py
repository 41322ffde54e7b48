"""torch's rules on which devices the operands of one CUDA kernel may lie.

torch generates a check that all are on one device, for each operator that native_functions.yaml
does not mark `device_check: NoCheck`. Those that it marks check for themselves. Most of them are
elementwise, and take one input that is a CPU tensor with no dimensions.
"""

import functools
from pathlib import Path

import torch
import torchgen

INDEXING = {"index", "_index_put_impl_"}
# The argument that an operator reads as a number, or moves to the right device itself.
FROM_ANY_DEVICE = {
    "fill_": "value",
    "masked_fill_": "value",
    "index_fill_": "value",
    "_index_put_impl_": "values",
}
TAKES_NO_OTHER_CPU_SCALAR = INDEXING | FROM_ANY_DEVICE.keys()


@functools.cache
def operators_that_check_for_themselves():
    # A YAML parser would take seconds, in each process.
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = path.read_text().split("\n- func: ")[1:]
    return {entry.partition("(")[0] for entry in entries if "\n  device_check: NoCheck" in entry}


def tensors_by_argument(op, args, kwargs):
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    for argument in schema:
        value = given.get(argument.name)
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.Tensor):
                yield argument, each


def is_cpu_scalar(argument, tensor):
    written = argument.alias_info is not None and argument.alias_info.is_write
    return tensor.is_cpu and not tensor.dim() and not written


def check_devices(op, args, kwargs):
    """Raise as torch would for a call whose tensors are not all on one device."""
    name = op.__name__.removesuffix(".default")
    family = name.partition(".")[0]
    checks_for_itself = name in operators_that_check_for_themselves()
    cpu_scalars_left = 0
    if checks_for_itself and family not in TAKES_NO_OTHER_CPU_SCALAR:
        cpu_scalars_left = 3 if family == "where" else 1

    devices = []
    for argument, tensor in tensors_by_argument(op, args, kwargs):
        if family in INDEXING and argument.name == "indices":
            if not tensor.is_cpu and tensor.device != args[0].device:
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the indexed tensor "
                    f"({args[0].device})"
                )
        elif argument.name == FROM_ANY_DEVICE.get(family) and not tensor.dim():
            continue
        elif cpu_scalars_left and is_cpu_scalar(argument, tensor):
            cpu_scalars_left -= 1
        elif tensor.device not in devices:
            devices.append(tensor.device)
    if len(devices) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{devices[0]} and {devices[1]}! (in the simulated kernel of {name})"
        )

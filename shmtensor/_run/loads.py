"""Which calls of `from_pretrained` are shared at once, and which are left to be interned later.

A load that converts its weights is worth sharing at once, since then only one process converts.
Any other load maps its file, and the kernel shares those pages already.
"""

import contextlib
from typing import Any

import torch

from shmtensor._hf import interception
from shmtensor._hf.interception import Load
from shmtensor._run import noticing
from shmtensor._run.options import OPTIONS
from shmtensor._tree.devices import is_gpu
from shmtensor.errors import InvalidRequestError, ShmTensorError

_CONVERTING = ("dtype", "torch_dtype", "quantization_config", "gguf_file")


class _LeftToItsFile(Exception):
    """The real load has shown that it converts nothing."""


def install() -> None:
    interception.install()
    if _load not in interception.everywhere:
        interception.everywhere.insert(0, _load)  # the program's own `hf.patch()` overrides this


def _load(load: Load) -> Any:
    from shmtensor._run import status

    is_on_gpu = _is_on_gpu(load)
    asks_to_convert = any(load.kwargs.get(key) not in (None, "auto") for key in _CONVERTING)
    if is_on_gpu or asks_to_convert:
        with noticing.paused():  # a skeleton is compared with a loaded model, tables and all
            result = _share(load, is_on_gpu)
    else:
        result = load.run()
    model = _model_in(result)
    noticing.wire_all(model)
    if not status.has_fallen_back(model):
        status.note(model, "it has not computed yet")
    return result


def _share(load: Load, is_on_gpu: bool) -> Any:
    from shmtensor._hf.sharing import Destination, SharedLoad
    from shmtensor._models import interning
    from shmtensor._run import daemons, status

    unconverted = []

    def load_or_leave(*args: Any, **kwargs: Any) -> Any:
        result = load.original(*args, **kwargs)
        if not is_on_gpu and status.is_shared(_model_in(result)):
            unconverted.append(_model_in(result))
            raise _LeftToItsFile
        return result

    shared = None
    failure = None
    try:
        # The entry goes with its last holder, as the program's own copy would.
        to = Destination(daemons.client(), put={"idle_ttl": 0}, may_be_on_gpu=OPTIONS.gpu)
        shared = SharedLoad(load._replace(original=load_or_leave), to, as_if_private=True)
        model = shared.model()
    except _LeftToItsFile:
        return unconverted.pop()
    except Exception as error:
        # Interning can share what a load cannot, so only a GPU or the daemon makes a fall-back.
        is_of_daemon = isinstance(error, ShmTensorError) and not isinstance(
            error, InvalidRequestError
        )
        if is_on_gpu or is_of_daemon:
            failure = status.Failure.of(error)
    else:
        interning.watch(model)  # the program may go on to convert it, or to train it
        return model
    # If the fault is in the program's own arguments, this raises as it would without us.
    result = load.run() if shared is None or shared.loaded is None else shared.loaded
    if failure and not status.is_shared(_model_in(result)):
        status.fall_back(_model_in(result), str(load.source), failure)
    return result


def _is_on_gpu(load: Load) -> bool:
    from shmtensor._entries.terms import device_name
    from shmtensor._hf import arguments

    with contextlib.suppress(ShmTensorError):
        _, device = arguments.checked(load)
        return is_gpu(device_name(device))
    return False


def _model_in(result: Any) -> torch.nn.Module:
    """With `output_loading_info`, a load returns a report too."""
    model: torch.nn.Module = result[0] if isinstance(result, tuple) else result
    return model

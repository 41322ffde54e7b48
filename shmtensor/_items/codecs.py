"""The user's `codec=`, for the objects that a record cannot hold by itself."""

import copyreg
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, Self

from shmtensor.errors import InvalidRequestError


class Codec(Protocol):
    """Such as the `pickle` module."""

    def dumps(self, value: Any, /) -> Any: ...
    def loads(self, data: Any, /) -> Any: ...


class Coder(NamedTuple):
    """A codec's two functions. They can be pickled, which a module cannot."""

    dumps: Callable[[Any], Any]
    loads: Callable[[Any], Any]

    @classmethod
    def of(cls, codec: Codec | None) -> Self | None:
        if codec is None:
            return None
        if not (hasattr(codec, "dumps") and hasattr(codec, "loads")):
            raise InvalidRequestError(
                f"a codec has dumps() and loads(), as the pickle module has; {codec!r:.80} does not"
            )
        return cls(codec.dumps, codec.loads)

    def encode(self, value: object) -> Any:
        """As `dumps`, but if that pickles a view, it takes just the view's own values."""
        torch = sys.modules.get("torch")
        if torch:
            copyreg.dispatch_table.setdefault(torch.Tensor, _reduce_tensor)
        token = _is_encoding.set(True)
        try:
            return self.dumps(value)
        finally:
            _is_encoding.reset(token)


_is_encoding = ContextVar("is_encoding", default=False)


def _reduce_tensor(tensor: Any) -> Any:
    """torch pickles a view's whole storage, so n rows of one tensor would take n times its size."""
    is_view = _is_encoding.get() and tensor.layout is sys.modules["torch"].strided
    if is_view and not tensor.is_nested and tensor.untyped_storage().nbytes() > tensor.nbytes:
        compact = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        vars(compact).update(vars(tensor))
        return compact.__reduce_ex__(2)
    return tensor.__reduce_ex__(2)

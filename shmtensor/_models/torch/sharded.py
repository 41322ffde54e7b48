"""Running a job on one rank of a sharded model, while the others help it gather tensors.

The first rank leads. Before each gather it tells the others which tensor it wants, and at the end
it tells them the outcome. So no rank is left waiting in a collective when the job fails.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shmtensor._models.torch import modules
from shmtensor._models.torch.modules import Model
from shmtensor.errors import ShmTensorError

T = TypeVar("T")


def on_first_rank(model: Model, job: Callable[[Callable[[Tensor], Tensor]], T]) -> T:
    """Every rank gets the result of `job(gather)`. A model that is not sharded has one rank."""
    for module in modules.submodules(model).values():
        if hasattr(module, "reshard"):  # FSDP2 may have left its parameters whole after a forward
            module.reshard()  # type: ignore[operator]
    shards: list[Any] = [
        t for t in modules.named_tensors(model).values() if hasattr(t, "full_tensor")
    ]
    if not shards:
        return job(lambda tensor: tensor)
    groups = max((shard.device_mesh for shard in shards), key=lambda m: m.size()).get_all_groups()
    indexes = {id(shard): index for index, shard in enumerate(shards)}

    def tell(message: object = None) -> Any:
        """Every rank calls this, and gets the first rank's message."""
        box = [message]
        for group in groups:  # one for each dimension of the mesh
            dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group)
        return box[0]

    @torch.no_grad()
    def whole(index: int) -> Tensor:
        tensor: Tensor = shards[index].full_tensor()
        return tensor

    def gather(tensor: Tensor) -> Tensor:
        return whole(tell(indexes[id(tensor)])) if id(tensor) in indexes else tensor

    is_first_rank = not any(map(dist.get_rank, groups))
    if is_first_rank:
        try:
            result = job(gather)
        except Exception as error:
            tell(error if isinstance(error, ShmTensorError) else ShmTensorError(repr(error)))
            raise
        tell(result)
        return result
    message = tell()
    while isinstance(message, int):  # the index of a tensor to gather
        whole(message)
        message = tell()
    if isinstance(message, Exception):
        raise message
    outcome: T = message
    return outcome

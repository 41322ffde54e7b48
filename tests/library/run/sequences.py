"""A program that knows nothing of shmtensor. It acts out steps on models, and tells what it saw."""

import copy
import ctypes
import gc
import hashlib
import io
import json
import os
import pickle
import sys
import tempfile
import types
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

WIDTH = 64
SHAPES = ["plain", "tied", "normed", "sliced", "recurrent"]


class Net(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.middle = nn.ReLU()
        self.last = nn.Linear(WIDTH, WIDTH)
        if shape == "tied":
            self.last.weight = self.first.weight
        elif shape == "normed":  # a call in training mode writes to buffers, and draws numbers
            self.middle = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())
        elif shape == "sliced":
            both = torch.randn(2, WIDTH, WIDTH) / WIDTH
            self.first.weight = nn.Parameter(both[0])
            self.last.weight = nn.Parameter(both[1].T)
        elif shape == "recurrent":
            self.middle = nn.GRU(WIDTH, WIDTH)

    def forward(self, x):
        x = self.middle(self.first(x))
        return self.last(x[0] if isinstance(x, tuple) else x)


class Forgetful(pickle.Pickler):
    """It writes an object anew each time. Whether two equal strings are one object varies."""

    def dump(self, value):
        self.fast = True
        super().dump(value)


FORGETFUL_PICKLE = types.SimpleNamespace(__name__="pickle", Pickler=Forgetful)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def described(tensor):
    """It reads a copy, since a NumPy view of the tensor itself would keep it from being shared."""
    if tensor is None:
        return None
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    bits = digest(ctypes.string_at(dense.data_ptr(), dense.nbytes))
    layout = [tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()]
    flags = [tensor.requires_grad, tensor.is_inference() or tensor._version, tensor.is_shared()]
    return f"{bits} {type(tensor).__name__} {layout} {flags}"


def is_in_an_entry(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:shmtensor" in line:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= tensor.data_ptr() < high:
                return True
    return False


class Scene:
    """Two models, and all that the steps so far have left. Each step is a method."""

    def __init__(self, kind, shape, folder):
        self.kind = kind
        self.shape = shape
        self.folder = folder
        self.models = [self.new(0), self.new(0)]  # equal, so that they come to share their memory
        self.optimizers = {}
        self.aliases = []
        self.losses = []
        self.files = {}

    def new(self, seed):
        torch.manual_seed(seed)
        return self.kind(self.shape)

    def act(self, step):
        name, index, *arguments = step
        try:
            result = getattr(self, name)(index, *arguments)
        except RuntimeError as error:  # torch's refusals must be the same too
            result = f"raised {error}"
        return {"step": step, "result": result, "state": self.state()}

    def state(self):
        state = {"random": described(torch.get_rng_state())}
        for index, model in enumerate(self.models):
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
                state[f"{index}.{name}"] = [described(tensor), described(tensor.grad)]
        for index, alias in enumerate(self.aliases):
            is_tensor = isinstance(alias, torch.Tensor)
            state[f"alias {index}"] = described(alias) if is_tensor else digest(alias.tobytes())
        return state

    def call(self, index):
        model = self.models[index]
        return model(torch.randn(3, WIDTH).to(next(model.parameters()).dtype))

    def serve(self, index, mode):
        with getattr(torch, mode)():
            return described(self.call(index))

    def switch(self, index, how):
        if how in ("eval", "train"):
            self.models[index].train(how == "train")
        else:
            self.models[index].requires_grad_(how == "thaw")

    def train(self, index, how):
        model = self.models[index]
        if how == "forward":  # its backward pass comes in a later step
            self.losses.append(self.call(index).square().mean())
        elif how == "backward":
            while self.losses:
                self.losses.pop().backward()
        else:
            if (model, how) not in self.optimizers:
                options = {"sgd": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}[how]
                optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, **options)
                self.optimizers[model, how] = optimizer
            model.zero_grad()
            self.call(index).square().mean().backward()
            self.optimizers[model, how].step()

    def cast(self, index, how):
        self.optimizers.clear()  # a fused step does not check the dtype of its momentum
        if how == "share_memory":
            self.drop_borrowers()
        getattr(self.models[index], how)()

    def copy(self, index, how):
        other = self.models[1 - index]
        if how == "deep":
            self.models[index] = copy.deepcopy(other)
        elif how == "shallow":
            self.models[index] = copy.copy(other)
        elif how == "pickle":
            self.models[index] = pickle.loads(pickle.dumps(other))
        elif how == "layer":
            self.models[index].last = other.last
        else:
            self.optimizers.clear()
            self.models[index].load_state_dict(other.state_dict(), assign=how == "assign")

    def edit(self, index, how):
        layer = self.models[index].first
        weight = layer.weight
        with torch.no_grad():
            if how == "all":
                for each in self.models[index].parameters():
                    each.mul_(0.5)
            elif how == "element":
                weight[1, 2] += 1
            elif how == "init":
                nn.init.normal_(weight, std=0.1)
            elif how == "data":
                weight.data = weight.data * 2
            elif how == "parameter":
                layer.weight = nn.Parameter(weight + 0.25)
            elif how == "numpy":
                weight.detach().view(torch.uint8).numpy()[0, 0] ^= 1
            elif how == "address":
                ctypes.memset(weight.data_ptr(), 0, 64)
            elif how == "grow":
                self.drop_borrowers()
                storage = weight.untyped_storage()
                size = storage.nbytes()
                storage.resize_(2 * size)
                storage.resize_(size)

    def alias(self, index, how):
        model = self.models[index]
        weight = model.first.weight.detach()
        if how == "row":
            self.aliases.append(weight[1])
        elif how == "state":
            self.aliases.append(model.state_dict()["last.weight"])
        elif how == "numpy":
            self.aliases.append(weight.view(torch.uint8).numpy()[:, :1])
        elif how == "dlpack":
            self.aliases.append(torch.from_dlpack(weight))
        elif how == "storage":
            self.aliases.append(weight.new_empty(0).set_(weight.untyped_storage()))

    def drop_borrowers(self):
        """Before torch itself moves a storage, and leaves NumPy and DLPack with freed memory."""
        tensors = [each for each in self.aliases if isinstance(each, torch.Tensor)]
        self.aliases = [each for each in tensors if each.untyped_storage().resizable()]

    def write_to_aliases(self, index):
        for alias in self.aliases:
            alias[index] += 1

    def save(self, index, how):
        model = self.models[index]
        if how == "safetensors":
            weights = {name: each.contiguous() for name, each in model.state_dict().items()}
            return digest(safetensors.torch.save(weights))
        file = io.BytesIO()
        torch.save(model if how == "whole" else model.state_dict(), file, FORGETFUL_PICKLE)
        return digest(file.getvalue())

    def load(self, index, how):
        """A new model, from a file of the other one. The result shows that no file has changed."""
        other = self.models[1 - index]
        descriptor, path = tempfile.mkstemp(dir=self.folder)
        with open(descriptor, "wb") as file:
            torch.save(other if how == "whole" else other.state_dict(), file)
        self.files[path] = Path(path).read_bytes()
        loaded = torch.load(path, weights_only=False, mmap=how == "mapped")
        if how == "whole":
            self.models[index] = loaded
        else:
            self.models[index] = self.new(1)
            self.models[index].load_state_dict(loaded, assign=how != "copied")
        return [Path(each).read_bytes() == saved for each, saved in self.files.items()]

    def replace(self, index, seed):
        self.optimizers.clear()
        self.models[index] = self.new(seed)
        gc.collect()

    def freeze_objects(self, _):
        """As servers do before they fork."""
        gc.freeze()

    def fork(self, _, in_parent, in_child):
        """The parent acts first. Neither may see what the other does."""
        its_turn, give_turn = os.pipe()
        hear, tell = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                os.close(give_turn)
                os.read(its_turn, 1)
                with open(tell, "w") as file:
                    json.dump([self.act(step) for step in in_child], file)
            finally:
                os._exit(0)
        os.close(its_turn)
        os.close(tell)
        seen = [self.act(step) for step in in_parent]
        os.close(give_turn)
        with open(hear) as file:
            seen += json.load(file)
        os.waitpid(pid, 0)
        return seen


def main():
    """Answer each line of steps with what was seen, and with how many steps ended on an entry."""
    for number, line in enumerate(sys.stdin):
        shape, steps = json.loads(line)
        # `run` soon stops sharing a class of model whose weights are replaced again and again.
        kind = type(f"Net{number}", (Net,), {"__module__": __name__})
        globals()[kind.__name__] = kind
        seen = []
        shared = 0
        with tempfile.TemporaryDirectory(dir=".") as folder:
            scene = Scene(kind, shape, folder)
            for step in steps:
                seen.append(scene.act(step))
                shared += any(is_in_an_entry(model.last.weight) for model in scene.models)
        print(json.dumps([seen, shared]), flush=True)

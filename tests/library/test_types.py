"""What a user's type checker makes of the API."""

import re
import subprocess
import sys

from tests.harness import ROOT

PROGRAM = """
import shmtensor
from shmtensor.data import DataLoader, SharedList
from torch import nn

class Model(nn.Module): ...

client = shmtensor.connect()
reveal_type(shmtensor.hf.from_pretrained(Model, "id"))  # Model
reveal_type(client.bind("w", Model()))  # Model
reveal_type(client.lease("w").entry)  # Entry
reveal_type(client.address)  # Path
reveal_type(shmtensor.distributed.broadcast("w"))  # Entry
reveal_type(shmtensor.data.SharedList(["a"])[0])  # str
reveal_type(SharedList.get_or_create("n", lambda: [1])[0])  # int
reveal_type(DataLoader([1]).client)  # Client | None
client.get("w", min_verison=1)
shmtensor.conect()
"""


def test_mypy_sees_real_types_and_misspelt_names(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Reading these libraries would take mypy a minute. Our own annotations are what is tested.
    skipped = "torch torch.* transformers transformers.* numpy numpy.* zmq zmq.* huggingface_hub"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n"
        f"[mypy-{','.join(skipped.split())},rich,rich.*,ml_dtypes]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = true\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-error-summary", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    revealed = [re.sub(r"\w+\.", "", each) for each in re.findall(r'type is "(.*)"', output)]
    assert revealed == re.findall(r"\)  # (.*)", PROGRAM), output
    assert re.findall(r'error: .*?"(\w+)"', output) == ["min_verison", "conect"], output

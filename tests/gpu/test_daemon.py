"""The daemon and its commands, with entries on a GPU."""

import json
import os
import subprocess

import psutil
import pytest
import torch
from safetensors.torch import save_file

from shmtensor_ctl import doctor
from tests.harness import MIB, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def test_a_reader_in_a_container_needs_only_the_runtime_folder(daemon, client, run):
    prefix = ["unshare", "--pid", "--ipc", "--mount", "--net", "--fork", "--mount-proc"]
    prefix += [] if os.geteuid() == 0 else ["--map-root-user"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    # The simulator's folder stands for the device, which a container is given too.
    empty_shm = """
        cd "${CUDA_SIM_FOLDER:-/}" && mount -t tmpfs tmpfs /dev/shm || exit
        if [ "$CUDA_SIM_FOLDER" ]; then
            mkdir -p "$CUDA_SIM_FOLDER" && mount --no-canonicalize --bind . "$CUDA_SIM_FOLDER"
        fi
        cd "$OLDPWD" && exec "$@"
    """
    client.put("w", {"gpu": torch.arange(3).cuda(), "host": torch.ones(1)})
    code = """
        w = client.get("w")
        say(os.getpid(), w["gpu"].device, w["gpu"].tolist(), w["host"].tolist())
        client.put("back", w["gpu"] + 1)
    """
    reader = run(daemon, code, prefix=[*prefix, "sh", "-c", empty_shm, "sh"])
    assert reader.finish() == "1 cuda:0 [0, 1, 2] [1.0]"
    assert client.get("back").tolist() == [1, 2, 3]


def test_preloads_of_each_kind_and_a_keepers_death(start_daemon, tmp_path):
    save_file({"w": torch.arange(3)}, tmp_path / "w.safetensors")
    table = "[[preload]]\nname = '{}'\nsource = './w.safetensors'\ndevice = 'cuda:0'\n"
    tables = table.format("default") + table.format("ipc") + "strategy = 'cuda_ipc'\n"
    (tmp_path / "d.toml").write_text(tables)
    daemon = start_daemon("--config", str(tmp_path / "d.toml"))
    with daemon.connect() as client:
        wait_until(lambda: client.stats().ready)
        listed = json.loads(daemon.ctl("list", "--json").stdout)
        kinds = [(entry["strategy"], entry["writable"]) for entry in listed]
        assert kinds == [("cuda_vmm", False), ("cuda_ipc", True)]
        held = client.get("default")["w"]
        (keeper,) = psutil.Process(daemon.pid).children()
        keeper.kill()
        wait_until(lambda: [entry.name for entry in client.list()] == ["default"])
        assert client.info("default").num_leases == 1
        assert held.tolist() == client.get("default")["w"].tolist() == [0, 1, 2]


def test_load_takes_a_gpu_strategy(daemon, client, tmp_path):
    save_file({"w": torch.arange(3)}, tmp_path / "w.safetensors")
    options = ["--device", "cuda:0", "--strategy", "cuda_vmm"]
    daemon.ctl("load", "w", tmp_path / "w.safetensors", *options)
    assert not psutil.Process(daemon.pid).children()
    daemon.ctl("restart")
    daemon.pid = client.stats().pid
    assert client.get("w")["w"].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("simulator")
def test_a_keeper_that_the_gpu_does_not_admit_gives_the_cure(gpu, run):
    code = f"""
        import ctypes
        from shmtensord.backends.keeper import Keeper, KeeperOrder
        ctypes.CDLL(None).simSetStickyError(46)
        say(Keeper({gpu!r}).answer(KeeperOrder("export", "segment", 8, "lease")).message)
    """
    message = run(None, code, env={"CUDA_VISIBLE_DEVICES": gpu.removeprefix("cuda:")}).hear()
    assert "exclusive-process mode" in message
    assert f"nvidia-smi -c DEFAULT -i {gpu.removeprefix('cuda:')}" in message


def test_doctor_tries_the_default_strategy(gpu, tmp_path, monkeypatch):
    (tmp_path / "nvidiactl").touch()
    found = doctor.cuda(tmp_path)
    assert (found.status, gpu in found.detail) == ("ok", True)

    hook = "import sys; sys.modules['cuda.bindings'] = None"
    monkeypatch.setattr(doctor, "_CUDA_PROBE", hook + doctor._CUDA_PROBE)
    found = doctor.cuda(tmp_path)
    assert (found.status, "cuda-bindings" in found.detail) == ("warning", True)


def test_a_follower_publishes_its_deploy_again_in_the_same_memory(daemon, client):
    def old_weights():
        return {"a": torch.zeros(1).cuda()}

    client.get_or_create("w", old_weights)
    tree = {"a": torch.full([16 * MIB], 7.0).cuda(), "b": torch.ones(3).cuda(), "c": torch.ones(2)}
    client.put("w", tree, metadata={"step": 7})
    tree["b"] = torch.arange(3.0).cuda()
    before = client.update("w", {"b": tree["b"]})
    assert len(before.segments) == 3
    with client.follow("w", keys=["c"]) as follower:
        free = torch.cuda.mem_get_info(0)[0]
        for _ in range(2):
            daemon.stop()
            daemon.start()
            client.get_or_create("w", old_weights)
            wait_until(lambda: client.info("w").origin == "deployed")
            got = client.get("w")
            assert got.keys() == tree.keys()
            assert all(torch.equal(got[key].cpu(), tree[key].cpu()) for key in tree)
            assert torch.cuda.mem_get_info(0)[0] > free - 32 * MIB
            del got
            after = client.info("w")
            assert (after.strategy, after.metadata) == ("cuda_vmm", before.metadata)
            assert after.bytes_by_device == before.bytes_by_device
            wait_until(lambda n=after.version: follower.current().entry.version == n)
    client.delete("w")
    wait_until(lambda: torch.cuda.mem_get_info(0)[0] > free + 32 * MIB)


def test_a_cuda_ipc_deploy_gives_way_after_a_full_stop(daemon, client):
    client.put("w", {"gpu": torch.ones(1).cuda(), "host": torch.ones(1)}, strategy="cuda_ipc")
    with client.follow("w", keys=["host"]) as follower:
        daemon.stop()
        daemon.start()
        client.get_or_create("w", lambda: {"host": torch.zeros(1)})
        wait_until(lambda: follower.current().tensors["host"].item() == 0)


def test_a_forked_follower_stays_on_a_deploy_whose_fd_it_lacks(daemon, client, run):
    client.put("w", {"gpu": torch.ones(1).cuda(), "host": torch.ones(1)})
    code = """
        follower = client.follow("w", keys=["host"], framework="numpy")
        if child := os.fork():
            follower.close()
            say("closed")
            os.waitpid(child, 0)
        else:
            pause()
            try:
                follower.refresh()
            except shmtensor.DeviceError as error:
                say("forked child" in str(error), follower.current().tensors["host"][0])
            os._exit(0)
    """
    program = run(daemon, code)
    assert program.hear() == "closed"
    daemon.stop()
    daemon.start()
    client.get_or_create("w", lambda: {"host": torch.zeros(1)})
    program.resume()
    assert program.finish() == "True 1.0"

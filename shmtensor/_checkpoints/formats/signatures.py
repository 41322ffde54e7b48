"""The first bytes by which each file format is recognised.

A suffix cannot be trusted to match the content, and the files in Hugging Face's cache have none.
"""

from shmtensor._checkpoints.contents import Checkpoint, Member
from shmtensor._checkpoints.files import FETCH_AGAIN, File, blaming, read_range, unreadable
from shmtensor._checkpoints.formats import numpy, safetensors, torch_save, torchscript
from shmtensor._checkpoints.formats.archives import Archive

_CONVERT = "convert it to safetensors"
_UNPACK = "unpack it first"
# Files that people mistake for a checkpoint, by their first bytes: what each is, and the cure.
_OTHERS = {
    b"version https://git-lfs": ("a Git LFS pointer, not the weights", "run 'git lfs pull'"),
    b"/annex/objects/": ("a git-annex pointer, not the weights", "run 'git annex get'"),
    b"<": ("a web page, not the weights", "download the raw file, logging in if need be"),
    b"GGUF": ("a GGUF file", _CONVERT),
    b"\x89HDF": ("an HDF5 file", _CONVERT),
    b"\x1f\x8b": ("compressed with gzip", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"\xfd7zXZ": ("compressed with xz", _UNPACK),
    b"BZh": ("compressed with bzip2", _UNPACK),
    b"\x80": (
        "a plain pickle, which is unsafe to load, or a truncated torch.save file",
        "if you trust it, load it yourself and save it with torch.save",
    ),
}


def is_known(file: File) -> bool:
    """Whether its first bytes are those of a format that `read` reads, or refuses by name."""
    head = read_range(file, 0, 512)
    return safetensors.matches(head) or head.lstrip().startswith((numpy.MAGIC, b"PK", *_OTHERS))


def read(file: File, loading: bool) -> Checkpoint:
    """Describe one file of any format. With `loading`, the tree is the one to publish."""
    with blaming(file.name):
        checkpoint = _read(file, read_range(file, 0, 512), loading)
    checkpoint.files = [Member(file.name, file.size, file.size)]
    return checkpoint


def _read(file: File, head: bytes, loading: bool) -> Checkpoint:
    if safetensors.matches(head):
        return safetensors.read(file)
    if head.startswith(numpy.MAGIC):
        return numpy.read_npy(file)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(Archive(file), loading)
    if head.startswith(b"\x80") and torch_save.LEGACY_MAGIC in head[:32]:
        return torch_save.read_legacy(file, loading)
    what, cure = _identify(head)
    raise unreadable(file.name, f"it is {what}", cure)


def _read_zip(archive: Archive, loading: bool) -> Checkpoint:
    """Tell the zip formats apart by their members. torch puts all of its in one folder, `root`."""
    for root, _, name in (member.partition("/") for member in archive.infos):
        if name == "data.pkl":
            is_script = f"{root}/constants.pkl" in archive.infos
            return (torchscript.read if is_script else torch_save.read_zip)(archive, root, loading)
    if not archive.infos or any(name.endswith(".npy") for name in archive.infos):
        return numpy.read_npz(archive)
    cause = "it is a zip archive, but not from torch.save, torch.jit.save or numpy.savez"
    raise unreadable(archive.file.name, cause, f"{_UNPACK}, or {_CONVERT}")


def _identify(head: bytes) -> tuple[str, str]:
    """What a file that we cannot read seems to be, and what the user can do about it."""
    if len(head) < 8:
        return "truncated" if head else "empty", FETCH_AGAIN
    if head[257:262] == b"ustar":
        return (
            "a tar archive",
            f"{_UNPACK}; if torch 0.1 wrote it, save it again with a newer torch",
        )
    for magic, known in _OTHERS.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(magic):
            return known
    return (
        f"not a safetensors, torch.save, TorchScript or NumPy file (it begins {head[:16]!r})",
        f"check the path, or {_CONVERT}",
    )

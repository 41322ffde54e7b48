"""The file formats. Each reader describes one file as a `contents.Checkpoint`.

`signatures.read` is the way in. It goes by a file's first bytes and not by its suffix:

    the file begins with          it is                    its reader
    a length, and then "{"        safetensors              safetensors.read
    NumPy's magic                 .npy                     numpy.read_npy
    a pickle of torch's magic     torch.save, legacy       torch_save.read_legacy
    "PK", and the zip archive has
      data.pkl and constants.pkl  TorchScript              torchscript.read
      data.pkl                    torch.save               torch_save.read_zip
      .npy members                .npz                     numpy.read_npz

Anything else is refused, by name if it is a common mistake such as a Git LFS pointer. `archives`
opens the zip files, and limits how far their members may expand.

A reader parses headers, and gives each tensor a `SavedStorage` that can open its bytes later. It
checks that those bytes are all in the file. It may raise any exception at a damaged file, since
`signatures.read` turns that into a `CheckpointError`.

torch's formats are pickles, and to unpickle a file in the usual way is to run it. So they are read
in layers:

1. `pickles` follows the pickle's instructions, but with a harmless stand-in for every class and
   function that it names. A stand-in only notes the arguments and the state that it is given.
2. `torch_pickles` recognises the calls by which torch would rebuild a tensor, and makes a `Stored`
   from their arguments. Other well-known calls become plain data, and the rest become `Opaque`.
3. `torch_save` uses that tree as it is, which is enough for most files. If it is loading something
   that only torch can rebuild, such as a sparse tensor, it calls `torch.load(weights_only=True)`,
   but only after the stand-ins have shown that every call in the file is harmless.

To add a format, write its reader and give `signatures` its first bytes.
"""

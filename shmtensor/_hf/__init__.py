"""Sharing the models that transformers and diffusers load.

Every way to load one, such as an Auto class or a pipeline, ends in the `from_pretrained` of one
base class. We catch that call, and answer it. So the libraries still choose the class, the config
and any remote code themselves.

One load takes these steps:

1. `interception` turns the call into a `Load`, and gives it to the handler, if there is one.
2. `arguments` sorts its arguments into those that change the weights, those that do not, and those
   that rule out sharing.
3. `revisions` finds which weights the source holds now: a commit, or a digest of a folder.
4. `settings` finds what else decides the weights: the classes' own settings, and the libraries.
5. `proved_loads` makes an entry's name from all that, and its fingerprint from the revision. The
   first caller runs the real load, proves that a skeleton gives the same model, and publishes to
   one of the `destinations`. Every caller builds a skeleton from the config, and binds it.
   `transformers_models` and `diffusers_models` know how.
6. If the proof fails, `sharing` has every caller load, and intern its model.
7. `progress` has a caller wait for another's load only while that one is at work.

There are two handlers, which make different promises:

- That of `hf.from_pretrained` serves a caller who has asked for sharing. It raises if the model
  cannot be shared.
- That of `patching` serves a program that knows nothing of us. The program must compute what it
  would have, so on any doubt it gets a private load and a warning. `hf.patch` uses it for every
  load, and `shmtensor._run` for those that convert the weights or go to a GPU.

`interception` and `patching` import neither torch nor the two libraries, since `run` installs them
in every Python process below it.
"""

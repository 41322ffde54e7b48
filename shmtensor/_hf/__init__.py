"""Sharing the models that transformers and diffusers load.

Every way to load one, such as an Auto class or a pipeline, ends in the `from_pretrained` of one
base class. We catch that call, and answer it. So the libraries still choose the class, the config
and any remote code themselves.

One load takes these steps:

1. `interception` turns the call into a `Load`, and gives it to the handler, if there is one.
2. `arguments` sorts its arguments into those that change the weights, those that do not, and those
   that rule out sharing.
3. `revisions` finds which weights the source holds now: a commit, or a digest of a folder.
4. `sharing` makes an entry's name from the arguments, and its fingerprint from the revision. The
   first caller runs the real load and publishes. Every caller builds a model with no weights from
   the config, and binds it. `transformers_models` and `diffusers_models` know how.

There are two handlers, which make different promises:

- That of `hf.from_pretrained` serves a caller who has asked for sharing. It raises if the model
  cannot be shared.
- That of `patching`, for `hf.patch` and `shmtensor-ctl run`, serves a program that knows nothing of
  us. The program must compute what it would have, so on any doubt it gets a private load and a
  warning.

`interception` and `patching` import neither torch nor the two libraries, since `run` installs them
in every Python process below it.
"""

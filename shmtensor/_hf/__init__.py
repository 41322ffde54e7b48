"""Sharing the models that transformers and diffusers load.

Every way to load one, such as an Auto class or a pipeline, ends in the `from_pretrained` of one
base class. `interception` catches that call, and `sharing` answers it. So the libraries still
choose the class, the config and any remote code themselves.
"""

"""The code that a transformers model brings with it, under `trust_remote_code`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import dynamic_module_utils
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils.hub import cached_file

from shmtensor.errors import InvalidRequestError


def commit_of(model_id: str, file: str, subfolder: str, hub: Mapping[str, Any]) -> str:
    """The commit that the revision in `hub` stands for now, found by fetching one file."""
    parts = Path(cached_file(model_id, file, subfolder=subfolder, **hub) or "").parts
    if "snapshots" not in parts:
        raise InvalidRequestError(f"{model_id!r} is neither a folder nor a model with a {file}")
    return parts[-2 - len(Path(subfolder).parts)]


def code_commits(
    model_class: type, source: str, arguments: Mapping[str, Any], hub: Mapping[str, Any]
) -> dict[str, str | None]:
    """The commit of each repository that has some of the model's code.

    None stands for code that comes with the weights, from their folder or their commit.
    """
    if not arguments.get("trust_remote_code"):
        return {}
    if "config" in arguments:
        references = getattr(arguments["config"], "auto_map", {})
    else:
        file = cached_file(source, "config.json", subfolder=arguments.get("subfolder", ""), **hub)
        references = json.loads(Path(file).read_bytes()).get("auto_map", {}) if file else {}
    commits: dict[str, str | None] = {}
    revision = arguments.get("code_revision")
    for reference in filter(None, map(references.get, (model_class.__name__, "AutoConfig"))):
        repository, _, name = reference.rpartition("--")
        repository = repository or source
        if os.path.isdir(repository) or (repository == source and revision is None):
            commits[repository] = None
        elif repository not in commits:
            module = f"{name.partition('.')[0]}.py"
            commits[repository] = commit_of(repository, module, "", {**hub, "revision": revision})
    return commits


def remote_class(
    auto_class: Any, config: Any, arguments: Mapping[str, Any], hub: Mapping[str, Any]
) -> Any:
    """The class from the hub that `auto_class.from_pretrained` would choose, or None.

    `auto_class.from_config` would find it too, but with no revision, token or cache folder.
    """
    reference = getattr(config, "auto_map", {}).get(auto_class.__name__)
    local = auto_class._model_mapping.get(type(config), None)
    package = getattr(local, "__module__", "transformers").partition(".")[0]
    if not reference or package not in ("transformers", "transformers_modules"):
        return None  # a class that the user has registered comes before remote code
    source, trusted = config.name_or_path, arguments.get("trust_remote_code")
    if not dynamic_module_utils.resolve_trust_remote_code(trusted, source, bool(local), True):
        return None
    found: Any = dynamic_module_utils.get_class_from_dynamic_module(
        reference, source, code_revision=arguments.get("code_revision"), **hub
    )
    found.register_for_auto_class(auto_class=auto_class)
    return add_generation_mixin_to_remote_model(found)

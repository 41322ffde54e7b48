"""Rules of CONTRIBUTING.md that no linter checks."""

import ast
from collections import Counter

import grimp

from tests.harness import ROOT

SOURCE = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for folder in ("shmtensor", "daemon", "clients")
    for path in (ROOT / folder).rglob("*.py")
}
HEAVY = {
    "PIL",
    "tokenizers",
    "torch",
    "numpy",
    "ml_dtypes",
    "huggingface_hub",
    "transformers",
    "safetensors",
}
HEAVY |= {"torchao", "tensordict", "diffusers"}
HEAVY |= {"zmq", "prometheus_client", "rich"}  # too much for the supervisor, or for a library


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for tree in SOURCE.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def test_there_is_one_fork_hook():
    hooked = [str(path) for path, tree in SOURCE.items() if "register_at_fork" in ast.unparse(tree)]
    assert hooked == ["shmtensor/_session/forks.py"]


def imports_in_functions():
    """Each as the name of its module, and the line."""
    for path, tree in SOURCE.items():
        parts = path.with_suffix("").parts[0 if path.parts[0] == "shmtensor" else 1 :]
        module = ".".join(parts).removesuffix(".__init__")
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                found = [
                    n for n in ast.walk(function) if isinstance(n, ast.Import | ast.ImportFrom)
                ]
                yield from ((module, statement.lineno) for statement in found)


def test_a_function_imports_only_what_would_slow_the_start():
    packages = ("shmtensor", "shmtensord", "shmtensor_ctl")
    graph = grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)
    late = [(module, line) for module, line in imports_in_functions() if module in graph.modules]
    assert late
    for module, line in late:
        brought_in = {
            each
            for imported in graph.find_modules_directly_imported_by(module)
            for details in graph.get_import_details(importer=module, imported=imported)
            if details["line_number"] == line
            for each in (imported, *graph.find_upstream_modules(imported))
        }
        assert brought_in & HEAVY, f"move line {line} of {module} to the top"

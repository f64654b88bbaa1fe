"""The shape of the source: the direction of imports, the size of folders, and where torch's private API is used."""

import ast
from pathlib import Path

import pytest

import fusegen

pytestmark = pytest.mark.quick

PACKAGE = Path(fusegen.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
MAX_FILES = 12

# Each may import those before it.
LAYERS = """
    torch_internals runtime ir errors config capture lowering scheduler codegen targets tuning debug backend shipping
    repro explain switch doctor cli
""".split()
# These patch Triton, or name its private modules.
OTHERS_PRIVATE_NAMES = {Path("runtime/triton/interpreter.py")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_replace", "_asdict")


def test_imports_run_one_way():
    for path, tree in SOURCES.items():
        if not (layer := path.parts[0].removesuffix(".py")).startswith("__"):
            for name in (name for name in imports(tree) if name.startswith("fusegen.")):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), f"{path} imports {name}"


def test_nothing_of_inductor_is_used_but_its_settings_and_the_base_class_for_the_cache():
    used = {name for tree in SOURCES.values() for name in imports(tree) if name.startswith("torch._inductor")}
    assert used == {"torch._inductor.config", "torch._inductor.output_code.OutputCode"}


def test_torchs_private_names_stay_in_one_package():
    """ATen's own ops, such as aten._softmax, are not private."""
    for path, tree in SOURCES.items():
        if path.parts[0] != "torch_internals" and path not in OTHERS_PRIVATE_NAMES:
            names = [part for name in imports(tree) if name.startswith("torch") for part in name.split(".")]
            for node in ast.walk(tree):
                if isinstance(node, ast.Attribute) and not ast.unparse(node.value).endswith(
                    ("self", "super()", "aten")
                ):
                    names.append(node.attr)
            assert not [*filter(is_private, names)] and "unittest.mock" not in imports(tree), path


def test_folders_stay_small():
    for folder in {(PACKAGE / path).parent for path in SOURCES}:
        files = [path for path in folder.iterdir() if path.is_file() and path.name != "__init__.py"]
        assert len(files) <= MAX_FILES, folder

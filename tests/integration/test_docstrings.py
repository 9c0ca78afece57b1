"""Every public function documents its arguments, and the shape of each array argument."""

import ast
import re

import pytest

from tests.helpers.paths import PROJECT_DIRECTORY

ARRAY_ANNOTATION = re.compile(r"(jax\.|np\.)?(Array|AnyArray|ArrayLike|ndarray)( \| None)?")
SHAPE_DESCRIPTION = re.compile(r"\[|[Ss]calar|shape|PRNG")


def iter_public_functions(module):
    classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
    members = [node for owner in classes if not owner.name.startswith("_") for node in owner.body]
    for node in [*module.body, *members]:
        if not isinstance(node, ast.FunctionDef):
            continue
        is_public = not node.name.startswith("_") or node.name in ("__init__", "__call__")
        decorators = map(ast.unparse, node.decorator_list)
        if is_public and not any(name.endswith(("overload", "override")) for name in decorators):
            yield node


def iter_undocumented_arguments(source):
    for function in iter_public_functions(ast.parse(source)):
        docstring = ast.get_docstring(function) or ""
        for node in ast.walk(function.args):
            if not isinstance(node, ast.arg) or re.fullmatch("self|cls|_.*", node.arg):
                continue
            entry = re.search(rf"^    \**{node.arg}:(.*(\n     .*)*)", docstring, re.MULTILINE)
            is_array = node.annotation and ARRAY_ANNOTATION.fullmatch(ast.unparse(node.annotation))
            if not entry or (is_array and not SHAPE_DESCRIPTION.search(entry[1])):
                yield f"{function.name}({node.arg})"


@pytest.mark.parametrize("package", ["vidjax", "data_pipelines", "configs"])
def test_public_functions_document_every_argument(package):
    undocumented = [
        f"{path.relative_to(PROJECT_DIRECTORY)}: {argument}"
        for path in (PROJECT_DIRECTORY / package).rglob("*.py")
        for argument in iter_undocumented_arguments(path.read_text())
    ]
    assert undocumented == []


def test_check_reports_missing_entry_and_missing_shape():
    source = '''
def blend(first: Array, second: Array, weight: float):
    """Blends two clips.

    Args:
        first: A clip of shape [T, H, W, 3].
        second: Another clip.
    """
'''
    assert list(iter_undocumented_arguments(source)) == ["blend(second)", "blend(weight)"]

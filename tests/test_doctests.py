"""The examples in the package's docstrings pass, and every public function has an example."""

import doctest
import inspect
from importlib import import_module

import pytest

import chariot
from chariot.files import PACKAGE_DIRECTORY

MODULE_NAMES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
PUBLIC_FUNCTION_NAMES = [
    name for name in chariot.__all__ if inspect.isfunction(getattr(chariot, name))
]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_give_their_documented_output(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = import_module(module_name.removesuffix(".__init__"))
    results = doctest.testmod(module, extraglobs={"chariot": chariot})
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("name", PUBLIC_FUNCTION_NAMES)
def test_public_function_documents_its_parameters_and_an_example(name):
    docstring = inspect.getdoc(getattr(chariot, name))
    assert "Parameters\n---" in docstring
    assert ">>> " in docstring

"""No two public classes in the package have the same name."""

import ast
from collections import Counter
from pathlib import Path

import chariot


def test_public_class_names_are_unique():
    name_counts = Counter(
        node.name
        for path in Path(chariot.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in name_counts.items() if count > 1] == []

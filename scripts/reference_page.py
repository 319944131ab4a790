"""The site's reference page: the signature and docstring of everything that users call."""

import ast
import inspect
from pathlib import Path
from textwrap import dedent
from typing import Any

import vibus
from vibus.runs.results import Run


def _entry(node: ast.ClassDef | ast.FunctionDef, lines: list[str]) -> str:
    """A definition as it is written, without its body, and then its docstring."""
    first = node.decorator_list[0] if node.decorator_list else node
    shown = lines[first.lineno - 1 : node.body[0].lineno - 1]
    if isinstance(node, ast.ClassDef):
        shown += [lines[part.lineno - 1] for part in node.body if isinstance(part, ast.AnnAssign)]
    code = dedent("\n".join(shown))
    return f"```python\n{code}\n```\n\n{ast.get_docstring(node) or ''}\n"


def _section(title: str, symbol: Any) -> str:
    source = inspect.getsource(symbol)
    node, lines = ast.parse(source).body[0], source.splitlines()
    notebook = Path("nbs", *symbol.__module__.split(".")[1:]).with_suffix(".ipynb").as_posix()
    text = f"## {title}\n\n{_entry(node, lines)}\n[Source and examples]({notebook})\n"
    for member in node.body if inspect.isclass(symbol) else []:
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            text += f"\n### {node.name}.{member.name}\n\n{_entry(member, lines)}"
    return text


def reference_page() -> str:
    symbols = {f"vibus.{name}": getattr(vibus, name) for name in dir(vibus)} | {"Run": Run}
    functions_first = sorted(symbols.items(), key=lambda item: inspect.isclass(item[1]))
    opening = "# Reference\n\nEverything that `import vibus` offers, and the `Run` it returns.\n"
    return "\n".join([opening, *(_section(*item) for item in functions_first)])

"""Renders the reference of the Python API from its signatures and docstrings."""

import ast
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

MODULES = "shunter", "shunter.eplb", "shunter.models"
# Calls return these, and users never construct them.
RETURNED = "Pending", "Routed", "Seating"
LINE = 116

INTRODUCTION = """\
<!-- `make api` writes this page from the docstrings. Edit those, not the page. -->

# Python API reference

This page lists every public name of the package `shunter`. [The native API](native.md),
[Transformers models](models.md) and [Expert placement](placement.md) show how to use them, and the
[glossary](glossary.md) defines the words. `deep_ep` has DeepEP's own API, with [these differences](migration.md).
"""


def render() -> str:
    modules = [importlib.import_module(name) for name in MODULES]
    parts = [INTRODUCTION.strip(), "| Module | Names |\n|---|---|\n" + "\n".join(map(_contents, modules))]
    for module in modules:
        parts += [f"## {module.__name__}", _docstring(module, module.__name__)]
        for name, value in _public(module):
            parts += _class(name, value) if inspect.isclass(value) else _function("###", name, name, value)
    return "\n\n".join(parts) + "\n"


def _public(module: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name in module.__all__ if callable(value := getattr(module, name))]


def _contents(module: Any) -> str:
    links = ", ".join(f"[`{name}`](#{name.lower()})" for name, _ in _public(module))
    return f"| `{module.__name__}` | {links} |"


def _class(name: str, cls: type) -> Iterator[str]:
    yield f"### {name}"
    if issubclass(cls, Exception):
        yield _code(f"class {name}({cls.__bases__[0].__name__})")
    elif name not in RETURNED:
        yield _code(_signature(name, cls, result=False))
    yield _docstring(cls, name)
    for member, value in vars(cls).items():
        title = f"{name}.{member}"
        if member.startswith("_"):
            continue
        if isinstance(value, property):
            yield from (f"#### {title}", _code(f"{member}: {_definition(value.fget)[1]}"), _docstring(value, title))
        elif isinstance(value, classmethod | staticmethod):
            yield from _function("####", title, title, value.__func__)
        elif inspect.isfunction(value):
            yield from _function("####", title, member, value)


def _function(level: str, title: str, name: str, function: Any) -> list[str]:
    return [f"{level} {title}", _code(_signature(name, function)), _docstring(function, title)]


def _definition(value: Any) -> tuple[list[str], str]:
    """Returns the parameters and the result as the source spells them, which no version of PyTorch changes."""
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.ClassDef):
        if "__init__" in (getattr(item, "name", None) for item in node.body):
            return _definition(value.__init__)
        fields = (item for item in node.body if isinstance(item, ast.AnnAssign))
        return [ast.unparse(field) for field in fields], ""
    assert isinstance(node, ast.FunctionDef)
    a = node.args
    defaults = [None] * (len(a.args) - len(a.defaults)) + a.defaults
    parameters = [_parameter(p, d) for p, d in zip(a.args, defaults, strict=True) if p.arg not in ("self", "cls")]
    if a.vararg or a.kwonlyargs:
        parameters.append("*" + (ast.unparse(a.vararg) if a.vararg else ""))
    parameters += map(_parameter, a.kwonlyargs, a.kw_defaults)
    if a.kwarg:
        parameters.append("**" + ast.unparse(a.kwarg))
    return parameters, ast.unparse(node.returns).strip("'") if node.returns else "None"


def _parameter(parameter: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")


def _signature(name: str, value: Any, result: bool = True) -> str:
    parameters, returns = _definition(value)
    tail = f" -> {returns}" if result else ""
    line = f"{name}({', '.join(parameters)}){tail}"
    return line if len(line) <= LINE else f"{name}(\n" + "".join(f"    {p},\n" for p in parameters) + f"){tail}"


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


def _docstring(value: Any, name: str) -> str:
    assert value.__doc__, f"{name} is public, so it needs a docstring"
    return inspect.cleandoc(value.__doc__)

"""Compares the public names and signatures of shunter and the drop-in with their committed listing."""

import importlib
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from deep_ep import _absent

ROOT = Path(__file__).parents[2]
LISTING = ROOT / "internal/verify/api/python.txt"
OURS = ("shunter", "deep_ep")


def public_modules() -> Iterator[ModuleType]:
    package = ROOT / "python/shunter"
    for path in sorted(package.rglob("*.py")):
        base = package / "_dropin" if "_dropin" in path.parts else package.parent
        parts = [part for part in path.relative_to(base).with_suffix("").parts if part != "__init__"]
        # DeepEP's users import _C, despite its name.
        if not any(part.startswith("_") and part != "_C" for part in parts):
            yield importlib.import_module(".".join(parts))


def public_names(module: ModuleType) -> list[str]:
    if "__all__" in vars(module):
        return list(module.__all__)
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return [name for name in own if not name.startswith("_")]


def signature(function: Any) -> str:
    """Leaves out annotations and addresses, whose text depends on the version of Python or on the run."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return re.sub(r" at 0x[0-9a-f]+", "", str(bare))


def list_class(name: str, cls: type) -> Iterator[str]:
    bases = [base.__name__ for base in cls.__mro__[1:-1] if not base.__name__.startswith("_")]
    yield f"{name} class({', '.join(bases)})"
    ancestry = [base for base in cls.__mro__ if base.__module__.startswith(OURS)]
    for base in ancestry:
        source = inspect.getsource(base)
        # Attributes are declared in the class's body, or assigned in its methods.
        fields = re.findall(r"^    (\w+): ", source.replace(base.__doc__ or "\0", ""), re.MULTILINE)
        for targets in re.findall(r"^ +(self\.[\w., ]+?)(?::.*?)? = ", source, re.MULTILINE):
            fields += re.findall(r"self\.(\w+)(?![\w.])", targets)
        yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
    for member in {member for base in ancestry for member in vars(base)}:
        value = inspect.getattr_static(cls, member)
        if isinstance(value, _absent._AbsentAttribute):
            continue
        function = getattr(value, "__func__", value)
        if not member.startswith("_"):
            kind = f" {type(value).__name__}" if function is not value else ""
            yield f"{name}.{member}{signature(function) if inspect.isfunction(function) else ''}{kind}"
        elif member in ("__init__", "__call__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__"):
            yield f"{name}.{member}{signature(function)}"


def list_api() -> set[str]:
    lines: set[str] = set()
    first_names: dict[int, str] = {}
    for module in sorted(public_modules(), key=lambda module: module.__name__):
        lines.add(f"{module.__name__} module")
        for short in public_names(module):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if not (inspect.isclass(value) or inspect.isroutine(value)):
                lines.add(name)
            elif (first := first_names.setdefault(id(value), name)) != name:
                lines.add(f"{name} = {first}")
            elif inspect.isclass(value):
                lines.update(list_class(name, value))
            else:
                lines.add(name + signature(value))
    return lines


def test_the_api_is_as_listed() -> None:
    lines = list_api()
    if os.environ.get("SHUNTER_TEST_REWRITE") == "1":
        LISTING.write_text("".join(f"{line}\n" for line in sorted(lines)))
    listed = set(LISTING.read_text().splitlines())
    changes = [f"- {line}" for line in sorted(listed - lines)] + [f"+ {line}" for line in sorted(lines - listed)]
    advice = "A line with - breaks its users. If the change is meant, run `make api` and commit the listing."
    assert not changes, "\n".join([f"the public API differs from {LISTING}:", *changes, advice])

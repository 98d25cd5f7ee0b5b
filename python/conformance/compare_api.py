"""Compares the public names in a checkout of DeepEP with those of the drop-in.

    python compare_api.py CHECKOUT

It reads the checkout's source without running it: the modules, their functions and classes, each class's methods and
attributes, all parameters, and the names that the extension modules bind. Each must exist in the drop-in, or raise an
error that gives the reason. The program prints the other names, and fails if there are any.
"""

import argparse
import ast
import collections
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import adapt
import torch
import torch.distributed as dist

FOUND, EXPLAINED, MISSING = "found", "absent with a reason", "missing"
Finding = tuple[str, str]
BINDING = re.compile(
    r'(?:class|enum)_<[^(]*\(m, "(?P<owner>\w+)"|\bm\.(?:def|attr)\("(?P<name>\w+)"|\.def\w*\("(?P<member>\w+)"'
)


def instances() -> dict[type, Any]:
    """Returns an object of each class whose attributes are only set by its constructor."""
    import deep_ep

    os.environ["SHUNTER_DEVICE"] = "cpu"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined, unused-ignore]
    world = dist.group.WORLD
    elastic = deep_ep.ElasticBuffer(world, num_max_tokens_per_rank=1, hidden=8)
    x, ids = torch.zeros(1, 8, dtype=torch.bfloat16), torch.zeros(1, 1, dtype=torch.int64)
    buffers = elastic, deep_ep.Buffer(world), deep_ep.HybridEPBuffer(world, 8, 1, 1)
    made = *buffers, elastic.dispatch(x, ids, num_experts=1)[3], deep_ep.EventOverlap()
    return {type(instance): instance for instance in made}


def look_up(owner: Any, owner_name: str, name: str) -> tuple[Any, Finding]:
    """Returns the drop-in's value for a name, or None, and what has been found."""
    from deep_ep._absent import REASONS, AbsentError

    full = f"{owner_name}.{name}"
    if inspect.ismodule(owner) and f"{owner.__name__}.{name}" in REASONS:
        return None, (EXPLAINED, full)
    try:
        return getattr(owner, name), (FOUND, full)
    except AttributeError as error:
        return None, (EXPLAINED if isinstance(error, AbsentError) else MISSING, full)


def compare_parameters(name: str, theirs: ast.FunctionDef, ours: Any) -> Iterator[Finding]:
    """Checks that each parameter has the same position. One that the drop-in refuses by name counts as explained."""
    parameters = inspect.signature(ours).parameters
    positions = [
        key for key, value in parameters.items() if value.kind is value.POSITIONAL_OR_KEYWORD and key != "self"
    ]
    refuses_others = any(value.kind is value.VAR_KEYWORD for value in parameters.values())
    wanted = [argument.arg for argument in theirs.args.args if argument.arg != "self"]
    for parameter in (*wanted, *(argument.arg for argument in theirs.args.kwonlyargs)):
        if parameter not in parameters:
            yield EXPLAINED if refuses_others else MISSING, f"{name}({parameter}=)"
        elif parameter in wanted and positions[wanted.index(parameter) :][:1] != [parameter]:
            # DeepEP's branches disagree on some positions, so callers must pass those parameters by name.
            yield EXPLAINED if refuses_others else MISSING, f"{name}({parameter}) at position {wanted.index(parameter)}"
        else:
            yield FOUND, f"{name}({parameter}=)"


def compare_class(name: str, theirs: ast.ClassDef, ours: type, instance: Any) -> Iterator[Finding]:
    methods = {node.name: node for node in theirs.body if isinstance(node, ast.FunctionDef)}
    stored = (node for node in ast.walk(theirs) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    attributes = {node.attr for node in stored if ast.unparse(node.value) == "self"}
    for member in sorted({*methods, *attributes}):
        if member.startswith("_") and not member.endswith("__"):
            continue
        value, finding = look_up(ours if member in methods else instance, name, member)
        yield finding
        if member in methods and value is not None:
            yield from compare_parameters(finding[1], methods[member], value)


def compare_module(name: str, source: str, known: dict[type, Any]) -> Iterator[Finding]:
    from deep_ep._absent import REASONS

    try:
        module = importlib.import_module(name)
    except ImportError:
        yield EXPLAINED if name in REASONS else MISSING, name
        return
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and name == "deep_ep" and "find_pkgs" not in (node.module or ""):
            yield from (look_up(module, name, alias.asname or alias.name)[1] for alias in node.names)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            value, finding = look_up(module, name, node.name)
            yield finding
            if value is not None and isinstance(node, ast.ClassDef):
                yield from compare_class(finding[1], node, value, known.get(value))
            elif value is not None and isinstance(node, ast.FunctionDef):
                yield from compare_parameters(finding[1], node, value)


def compare_extension(name: str, source: str) -> Iterator[Finding]:
    """Compares the names that a file of C++ binds."""
    module, owner, owner_name = importlib.import_module(name), None, ""
    for match in BINDING.finditer(source):
        if match["owner"]:
            owner, (_, owner_name) = found = look_up(module, name, match["owner"])
            yield found[1]
        elif match["name"]:
            yield look_up(module, name, match["name"])[1]
        elif match["member"] and owner is not None:
            yield look_up(owner, owner_name, match["member"])[1]


def compare(checkout: Path) -> Iterator[Finding]:
    known = instances()
    for path in sorted(checkout.glob("deep_ep/**/*.py")):
        name = ".".join(path.relative_to(checkout).with_suffix("").parts).removesuffix(".__init__")
        yield from compare_module(name, path.read_text(), known)
    usual = "deep_ep._C" if (checkout / "deep_ep/buffers").is_dir() else "deep_ep_cpp"
    for path in sorted(path for path in checkout.glob("csrc/**/*") if path.suffix in (".cpp", ".hpp", ".cu")):
        yield from compare_extension("hybrid_ep_cpp" if "hybrid_ep" in path.parts else usual, path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--explained", action="store_true", help="also print the names that are absent with a reason")
    options = parser.parse_args()
    if not (options.checkout / "deep_ep/__init__.py").is_file():
        parser.error(f"{options.checkout} is not a checkout of DeepEP")
    adapt.require_shunter()
    findings = dict.fromkeys(compare(options.checkout))
    for status, name in findings:
        if status == MISSING or (status == EXPLAINED and options.explained):
            print(f"{status}: {name}")
    counts = collections.Counter(status for status, _ in findings)
    print(", ".join(f"{counts[status]} {status}" for status in (FOUND, EXPLAINED, MISSING)))
    sys.exit(1 if counts[MISSING] else 0)


if __name__ == "__main__":
    main()

"""Holds the manual to the code: its links, its lists, its generated page, and the programs that it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import api_reference
import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(path: str) -> str:
    return (ROOT / path).read_text()


def blocks(page: str, language: str) -> list[str]:
    return [body for kind, body in FENCED.findall(read(page)) if kind == language]


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def lines(code: str) -> list[str]:
    return [line for line in code.splitlines() if line]


def test_every_link_has_a_target() -> None:
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_every_path_that_a_page_names_exists() -> None:
    pattern = r"(?:(?<=[\s`])|(?<=[\s`]\./))((?:internal|cmd|python|examples|scripts|bench|\.ci)/[\w./-]*\w)"
    named = {(page.name, path) for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert not [(page, path) for page, path in sorted(named) if "NAME" not in path and not (ROOT / path).exists()]


def test_the_readme_lists_every_page() -> None:
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in read("README.md")]


def test_the_architecture_lists_every_package() -> None:
    # A package inside another one is described with it.
    packages = {file.parent for top in ("cmd", "internal") for file in (ROOT / top).rglob("*.go")}
    outermost = sorted(str(path.relative_to(ROOT)) for path in packages if packages.isdisjoint(path.parents))
    assert not [path for path in outermost if f"`{path}`" not in read("docs/architecture.md")]


def test_one_page_has_all_variables() -> None:
    rows = re.findall(r"^\| `(SHUNTER_\w+)` \|", read("docs/variables.md"), re.MULTILINE)
    assert sorted(rows) == sorted(read("internal/verify/api/variables.txt").split())


def test_the_reference_is_as_generated() -> None:
    page, text = ROOT / "docs/python-api.md", api_reference.render()
    if os.environ.get("SHUNTER_TEST_REWRITE") == "1":
        page.write_text(text)
    assert page.read_text() == text, "a docstring or a signature has changed; run `make api` and commit the page"


def test_the_readme_shows_lines_of_its_example() -> None:
    (shown,) = blocks("README.md", "python")
    assert set(lines(shown)) <= set(lines(read("examples/python/layer.py")))


def test_every_example_that_makes_a_group_chooses_its_gpu() -> None:
    pages = [page for page in PAGES if page.name != "python-api.md"]
    programs = {page.name: "".join(blocks(str(page), "python")) for page in pages}
    programs |= {path.name: path.read_text() for path in ROOT.glob("examples/python/*.py")}
    making = {name for name, text in programs.items() if re.search(r"ExpertGroup\(|Buffer\(|models\.load\(", text)}
    assert "README.md" in making and not [name for name in making if "torch.cuda.set_device(" not in programs[name]]


def test_the_tutorial_shows_its_whole_program() -> None:
    _docstring, *program = lines(read("examples/python/tutorial.py"))
    assert lines("".join(blocks("docs/tutorial.md", "python"))) == program


@pytest.mark.tier("full")
@pytest.mark.parametrize("run", [0, 1], ids=["one node", "two nodes"])
def test_the_tutorial_prints_what_it_says(run: int) -> None:
    command, output = blocks("docs/tutorial.md", "sh")[run], blocks("docs/tutorial.md", "text")[run]
    command = command.replace("torchrun", '"$0" -m torch.distributed.run --local-addr 127.0.0.1')
    result = subprocess.run(["sh", "-c", command, sys.executable], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == output

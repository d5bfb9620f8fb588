"""Fails if a crate's modules import each other in a circle, or if one is included by `#[path]`.

Siblings are compared: `a::x` importing `b::y` is an edge from `a` to `b`. A module may import its
parent and its children. Tests and fuzz targets may import anything.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ItemPath = tuple[str, ...]

USE = re.compile(r"^ *(?:pub\S* )?use ([^;]+);", re.MULTILINE)
QUALIFIED = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def expand(tree: str) -> Iterator[ItemPath]:
    """Yields each path of a `use` tree such as `a::{b, c::{d, e}}`."""
    prefixes: list[ItemPath] = [()]
    path: ItemPath = ()
    for token in re.findall(r"\w+|[{},]", re.sub(r"\s+as\s+\w+", "", tree)) + [","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in (",", "}"):
            path += (token,)
            continue
        elif path:
            yield prefixes[-1] + path
        if token == "}":
            prefixes.pop()
        path = ()


def read_modules(source: Path) -> dict[ItemPath, str]:
    """Returns each module's code, without comments and unit tests."""
    modules = {}
    for file in source.rglob("*.rs"):
        name = file.relative_to(source).with_suffix("").parts
        if not {"tests", "fuzz"} & set(name):
            code = re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", re.sub("//.*", "", file.read_text()))[
                0
            ]
            modules[name[:-1] if name[-1] in ("mod", "lib", "main") else name] = code
    return modules


def imports_of(module: ItemPath, modules: dict[ItemPath, str]) -> Iterator[ItemPath]:
    """Yields what the module names of its own crate, as paths from the crate's root."""
    code = modules[module]
    for tree in USE.findall(code) + QUALIFIED.findall(USE.sub("", code)):
        for path in expand(tree):
            if path[0] == "crate":
                yield path[1:]
            elif path[0] == "self":
                yield module + path[1:]
            elif up := path.count("super"):
                yield module[:-up] + path[up:]
            elif module + path[:1] in modules:
                yield module + path


def home_of(item: ItemPath, imports: dict[ItemPath, list[ItemPath]]) -> ItemPath:
    """Returns the module that defines the item, following re-exports."""
    depth = max(n for n in range(len(item) + 1) if item[:n] in imports)
    module, name = item[:depth], item[depth : depth + 1]
    origins = (it for it in imports[module] if name and it[-1:] == name and it != module + name)
    return next((home_of(origin, imports) for origin in origins), module)


def find_circle(modules: dict[ItemPath, str]) -> list[str]:
    """Returns one circle of imports, or an empty list."""
    imports = {module: list(imports_of(module, modules)) for module in modules}
    graph: TopologicalSorter[str] = TopologicalSorter()
    for module, items in imports.items():
        for home in (home_of(item, imports) for item in items):
            split = next((n for n, (a, b) in enumerate(zip(module, home), 1) if a != b), None)
            if split:
                graph.add("::".join(home[:split]), "::".join(module[:split]))
    try:
        graph.prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def complaints() -> Iterator[str]:
    """Yields what is wrong with the crates below the current folder."""
    for source in [Path("src"), *sorted(Path().glob("*/src"))]:
        if circle := find_circle(read_modules(source)):
            yield f"{source}: these modules import each other: {' -> '.join(circle)}"
        for file in source.rglob("*.rs"):
            if "#[path" in file.read_text():
                yield f"{file}: use a crate in place of #[path]"


if __name__ == "__main__":
    sys.exit("\n".join(complaints()) or 0)

#!/usr/bin/env python3
"""Checks that the crates depend on each other in one direction, and that no crate's top-level modules form a cycle."""

import graphlib
import re
import sys
import tomllib
from pathlib import Path

FOUNDATION = {"types", "config", "store", "core"}
# Each crate's directory, and the workspace crates that it may depend on.
ALLOWED_DEPENDENCIES = {
    "common/types": set(),
    "common/config": {"types"},
    "common/store": {"types"},
    "common/core": {"types", "config", "store"},
    "common/backends": {"types", "store"},
    "worker": FOUNDATION,
    "dispatcher": FOUNDATION,
    ".": FOUNDATION | {"backends", "worker", "dispatcher"},
}


def list_dependency_errors(crate: Path, allowed: set[str]) -> list[str]:
    manifest = tomllib.loads((crate / "Cargo.toml").read_text())
    names = {
        name.removeprefix("turno-")
        for name in manifest["dependencies"]
        if name.startswith("turno-")
    }
    return [
        f"{crate} must not depend on turno-{name}" for name in sorted(names - allowed)
    ]


def list_cycle_errors(crate: Path) -> list[str]:
    source_directory = crate / "src"
    imports: dict[str, set[str]] = {}
    for path in sorted(source_directory.rglob("*.rs")):
        parts = path.relative_to(source_directory).with_suffix("").parts
        if "tests" in parts:
            continue
        code = re.sub(
            r"//.*", "", path.read_text().split("#[cfg(test)]\nmod tests {")[0]
        )
        is_top_level = len(parts) == 1 or parts[1:] == ("mod",)
        root = "(?:crate|super)" if is_top_level else "crate"
        paths = re.findall(rf"\b{root}::(\w+|\{{[^;]*\}})", code)
        imports.setdefault(parts[0], set()).update(
            re.findall(r"(?<![:\w])\w+", " ".join(paths))
        )
    graph = {
        module: (names & imports.keys()) - {module} for module, names in imports.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [f"{crate} has a module cycle: {' -> '.join(reversed(error.args[1]))}"]
    return []


def main() -> None:
    errors: list[str] = []
    for directory, allowed in ALLOWED_DEPENDENCIES.items():
        errors += list_dependency_errors(Path(directory), allowed) + list_cycle_errors(
            Path(directory)
        )
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()

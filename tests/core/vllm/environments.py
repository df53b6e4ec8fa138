"""Real virtual environments, whose packages have a version and cannot be imported."""

import sysconfig
import venv
from pathlib import Path


def make_environment(folder, **versions):
    """Takes a version for each distribution, and returns the interpreter."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for name, version in versions.items():
        (module := packages / name.removesuffix("_cpu")).mkdir()
        (module / "__init__.py").write_text("raise SystemExit('It was imported.')")
        (record := packages / f"{name}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return str(folder / "bin/python")

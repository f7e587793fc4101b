"""Prints what `make floors` installs: each dependency at the lowest version that we declare.

The extras `transformers` and `peft` are left out. They need newer releases of some dependencies,
which would then go untried at the versions that everybody else may have.
"""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def floors():
    declared = [*PROJECT["dependencies"], *EXTRAS["dicom"], *EXTRAS["timm"]]
    return dict(re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", line).groups() for line in declared)


if __name__ == "__main__":
    print("\n".join(f"{name}=={version}" for name, version in floors().items()))
    print("\n".join(tool for tool in EXTRAS["dev"] if not tool.startswith(PROJECT["name"])))

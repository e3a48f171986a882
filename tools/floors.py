"""The lowest versions that pyproject.toml allows, as constraints for pip: `python -m tools.floors`."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def floors() -> dict[str, str]:
    """Each dependency's floor, with those of the `grpc` and `ray` extras. An extra overrules. Each must have one."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = [*project["dependencies"], *extras["grpc"], *extras["ray"]]
    return dict(re.findall(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement)[0] for requirement in required)


def tested() -> dict[str, str]:
    pins = re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    return {name.lower().replace("_", "-"): version for name, version in pins}


def lowest() -> str:
    """The constraints. torch stays at the tested version, since another is a download of gigabytes."""
    return "".join(f"{name}=={version}\n" for name, version in (floors() | {"torch": tested()["torch"]}).items())


if __name__ == "__main__":
    print(lowest(), end="")

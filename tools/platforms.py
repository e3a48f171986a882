"""Checks from Linux that macOS and Windows can install the package and have what it calls: `make test-platforms`."""

import subprocess
import sys
import tempfile
import tomllib

from packaging.requirements import Requirement

from tools.floors import ROOT

# Python's name for each system, and that of its wheels.
PLATFORMS = {"darwin": "macosx_14_0_arm64", "win32": "win_amd64"}
# What only the server uses.
_SERVER = (
    r"(litesplit|app)/(api/|store/|system/processes\.py|workers/(compilers|ipc|pool|worker)/|"
    r"workers/(cluster/actor|mobile_jobs)\.py)"
)


def requirements_on(platform: str) -> list[str]:
    """pip judges a marker by the system that it runs on, whatever its `--platform`, so they are judged here."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["heic"]])
    wanted = (each for each in listed if not each.marker or each.marker.evaluate({"sys_platform": platform}))
    return [f"{each.name}{each.specifier}" for each in wanted]


def main() -> None:
    for platform, wheels in PLATFORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            download = "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", f"--platform={wheels}"
            subprocess.run([sys.executable, "-m", *download, "-d", folder, *requirements_on(platform)], check=True)
        print(f"{platform}: every dependency has a wheel for {wheels}", flush=True)
        mypy = "mypy", f"--platform={platform}", f"--cache-dir=.mypy_cache/{platform}", "--follow-imports=silent"
        subprocess.run([sys.executable, "-m", *mypy, "--exclude", _SERVER], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()

"""Where the accelerator's Vulkan driver comes from."""

import os
import shlex
from pathlib import Path

from platformdirs import user_data_path

from litesplit.errors import NoVulkan

# With one of these set, Vulkan's loader looks for no other driver.
_OVERRIDES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")


def driver_folder() -> Path:
    """The folder that `install_command` fills. Its driver is offered beside the system's own."""
    return user_data_path("litesplit") / "vulkan"


def install_command() -> str:
    """The shell line that installs Vulkan's loader and Mesa's software driver, without root."""
    return f"micromamba create -y -p {shlex.quote(str(driver_folder()))} -c conda-forge mesa-lavapipe libvulkan-loader"


def driver_variables() -> dict[str, str]:
    """The environment variables that show the installed driver to Vulkan's loader."""
    installed = map(str, sorted(driver_folder().glob("share/vulkan/icd.d/*.json")))
    files = os.pathsep.join(filter(None, [os.environ.get("VK_ADD_DRIVER_FILES"), *installed]))
    return {"VK_ADD_DRIVER_FILES": files} if files else {}


def no_vulkan(cause: str = "no adapter") -> NoVulkan:
    unset = "".join(f"unset {name}; " for name in _OVERRIDES if name in os.environ)
    return NoVulkan(
        f"LiteRT's GPU accelerator finds no Vulkan driver that it can use ({cause}). "
        f"This installs one that needs no GPU: {unset}{install_command()}"
    )

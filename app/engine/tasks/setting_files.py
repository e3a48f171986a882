"""The settings that users keep in files."""

from collections.abc import Callable, Mapping
from typing import Any

from litesplit.engine.media.labels import read_labels
from litesplit.engine.media.vocabulary import read_vocabulary

# What reads each from a file's bytes, by the setting's name.
SETTING_FILES: Mapping[str, Callable[[bytes], list[str]]] = {"labels": read_labels, "vocabulary": read_vocabulary}


def read_setting_files(contents: Mapping[str, bytes]) -> dict[str, Any]:
    """The settings by name, from their files by name."""
    return {name: SETTING_FILES[name](content) for name, content in contents.items()}

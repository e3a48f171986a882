"""The settings in `~/.aws`, which obstore does not read. As in AWS's own tools, variables come before them."""

import logging
import os
from configparser import ConfigParser, Error
from pathlib import Path

from litesplit.errors import BadConfiguration

log = logging.getLogger(__name__)
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE")
_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
# Each of these needs a sign-in, or a program, to turn it into keys.
_INDIRECT = ("role_arn", "sso_session", "sso_start_url", "login_session", "credential_process")


def _section(variable: str, default: str, *names: str) -> dict[str, str] | None:
    path, parser = (
        Path(os.environ.get(variable) or default).expanduser(),
        ConfigParser(interpolation=None, strict=False),
    )
    try:
        parser.read(path, "utf-8-sig")
    except (Error, UnicodeError):
        # The parser's own message would quote the line, which may hold a key.
        raise BadConfiguration(f"{path} is not an INI file in UTF-8: mend it, or set {variable} to another.") from None
    return next((dict(parser[name]) for name in names if name in parser), None)


def _any_set(*variables: str) -> bool:
    return any(map(os.environ.get, variables))


def profile_settings() -> dict[str, str]:
    """What the profile in `AWS_PROFILE`, or the default one, adds to the variables, under obstore's names."""
    chosen, has_credentials = os.environ.get("AWS_PROFILE"), _any_set(*_CREDENTIAL_VARIABLES)
    if _any_set("AWS_ACCESS_KEY_ID") and not os.environ.get("AWS_SECRET_ACCESS_KEY", "").strip():
        raise BadConfiguration("AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is empty: set both, or neither.")
    name = chosen or "default"
    config = _section("AWS_CONFIG_FILE", "~/.aws/config", f"profile {name}", *["default"] * (name == "default"))
    credentials = _section("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name)
    if chosen and config is None and credentials is None and not has_credentials:
        raise BadConfiguration(f"AWS_PROFILE is {name!r}, but ~/.aws has no such profile: add it, or unset that.")
    profile, settings = (config or {}) | (credentials or {}), {}
    if profile.get("region") and not _any_set("AWS_REGION", "AWS_DEFAULT_REGION"):
        settings["region"] = profile["region"]
    if profile.get("endpoint_url") and not _any_set("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        settings["endpoint"] = profile["endpoint_url"]
    if has_credentials:
        return settings
    if indirect := next((key for key in _INDIRECT if key in profile), None):
        problem = (
            f"The AWS profile {name!r} gets its keys through {indirect}, which litesplit cannot follow: "
            "set the variables that `aws configure export-credentials --format env` prints."
        )
        if chosen:
            raise BadConfiguration(problem)
        log.warning("%s Trying this machine's own role instead.", problem)
        return settings
    return settings | {key.removeprefix("aws_"): profile[key] for key in _KEYS if profile.get(key)}

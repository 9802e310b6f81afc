"""Parse data locations, and keep database passwords out of messages."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, unquote

from pydantic import BeforeValidator, SecretStr

SCHEME_PATTERN = r"postgres(?:ql)?://"
# The password group is greedy, because users leave "@" and "/" unescaped.
PASSWORD_PATTERN = re.compile(
    rf"^({SCHEME_PATTERN}[^:/@]*):(?!\d+/[^@]*\?)(.*)@(?=[^@]*$)", re.DOTALL
)


def _parse_location(value: Any) -> Any:
    """Convert a PostgreSQL URL to a SecretStr and other text to a Path. Reject other URLs."""
    if not isinstance(value, str):
        return value
    if re.match(SCHEME_PATTERN, value):
        return SecretStr(value)
    if "://" in value or re.search(r"password\s*=", value, re.IGNORECASE):
        raise ValueError("write the database URL as postgresql://USER@HOST:PORT/NAME")
    return Path(value)


DataLocation = Annotated[Path | SecretStr, BeforeValidator(_parse_location)]


def escape_password(url: SecretStr) -> str:
    """Return `url` with its password percent-encoded.

    Otherwise the driver could parse part of the password as a host and quote it in an error.
    """
    return PASSWORD_PATTERN.sub(
        lambda match: f"{match[1]}:{quote(unquote(match[2]), safe='')}@", url.get_secret_value()
    )


def format_redacted_location(location: Path | SecretStr) -> str:
    """Return a path, or a URL without its password and query string, for use in messages."""
    if isinstance(location, Path):
        return str(location)
    return PASSWORD_PATTERN.sub(r"\1@", location.get_secret_value()).partition("?")[0]

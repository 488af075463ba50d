"""What the gateway is told when the daemon starts. No request can change it."""

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from turnkeep.core.errors import InvalidArgument

Vendor = Literal["openai", "anthropic"]

EXAMPLES: dict[Vendor, str] = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


@dataclass(frozen=True)
class GatewaySettings:
    """An upstream is the base URL that its vendor's SDK would be given."""

    openai_upstream: str | None = None
    anthropic_upstream: str | None = None
    token_budget: int | None = None

    def __post_init__(self) -> None:
        _check("openai", self.openai_upstream)
        _check("anthropic", self.anthropic_upstream)

    def root(self, vendor: Vendor) -> str:
        """The URL that stands for the gateway's `/v1`. Raises InvalidArgument if there is none."""
        if vendor == "openai" and self.openai_upstream:
            return self.openai_upstream.rstrip("/")
        if vendor == "anthropic" and self.anthropic_upstream:
            return self.anthropic_upstream.rstrip("/").removesuffix("/v1") + "/v1"
        raise no_upstream(vendor)


def no_upstream(vendor: Vendor) -> InvalidArgument:
    return InvalidArgument(
        f"this daemon has no upstream for this API; start it with --{vendor}-upstream {EXAMPLES[vendor]}, "
        f"or set TURNKEEP_{vendor.upper()}_UPSTREAM"
    )


def _check(vendor: Vendor, url: str | None) -> None:
    if url and not _is_plain_url(url):  # the error leaves it out, since it may hold a key
        raise InvalidArgument(
            f"--{vendor}-upstream: expected a URL such as {EXAMPLES[vendor]}, with no password, query or fragment"
        )


def _is_plain_url(url: str) -> bool:
    if not url.isascii() or not url.isprintable() or any(character in url for character in " ?#@"):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False

"""Access control: the bearer token, the Host allowlist and the security headers.

Items are user data, so a page from another origin must not be able to read them.
"""

import hmac
import ipaddress
import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mfi_worker.config import Settings
from mfi_worker.model.errors import UsageError
from mfi_worker.web.api import build_json_response

_PROBE_PATHS = ("/healthz", "/readyz")
_SECURITY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class AuthMiddleware:
    """Rejects unauthorized requests and request bodies, and adds the security headers."""

    def __init__(
        self, app: ASGIApp, token: str | None, allowed_hosts: frozenset[str] | None
    ) -> None:
        """
        Args:
            token: The required bearer token, or None if requests need none.
            allowed_hosts: The lower-case Host values allowed besides loopback, or None for any.
        """
        self._app = app
        self._token = token.encode() if token else None
        self._allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        handler = self._check_request(scope) or self._app
        await handler(scope, receive, send_with_security_headers)

    def _check_request(self, scope: Scope) -> Response | None:
        """Returns the error response for a rejected request, or None for an allowed one."""
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0":
            return build_json_response(
                {"error": "A request must not have a body."},
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                {"Connection": "close"},
            )
        if scope["path"] in _PROBE_PATHS:
            return None
        if not self._is_host_allowed(headers.get(b"host", b"")):
            return build_json_response(
                {"error": "The host name in the Host header is not listed in --hosts."},
                HTTPStatus.FORBIDDEN,
            )
        # The document at / contains no data, and prompts for the token.
        if scope["path"] != "/" and not self._is_authorized(headers.get(b"authorization", b"")):
            return build_json_response(
                {"error": "Send the token in the header `Authorization: Bearer TOKEN`."},
                HTTPStatus.UNAUTHORIZED,
                {"WWW-Authenticate": "Bearer"},
            )
        return None

    def _is_host_allowed(self, host_header: bytes) -> bool:
        if self._allowed_hosts is None:
            return True
        host = re.sub(r":\d*$", "", host_header.decode("latin-1").lower())
        return host in self._allowed_hosts or _is_loopback(host.strip("[]"))

    def _is_authorized(self, authorization_header: bytes) -> bool:
        if self._token is None:
            return True
        scheme, _, credentials = authorization_header.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(credentials.strip(), self._token)


def resolve_access_policy(settings: Settings) -> tuple[str | None, frozenset[str] | None]:
    """Returns the `token` and `allowed_hosts` arguments of `AuthMiddleware`.

    Raises:
        UsageError: If the token is invalid, or if `settings` would expose the data by accident.
    """
    token = _load_token(settings)
    allows_remote_clients = bool(token) or settings.open_to_all
    listen_host = settings.listen[0]
    if not allows_remote_clients and not _is_loopback(listen_host):
        raise UsageError(
            f"--listen {listen_host} would expose the items to other machines. Set a token in "
            "MFI_TOKEN or --token-file, or pass --open-to-all to allow unauthenticated access."
        )
    if allows_remote_clients and not settings.hosts:
        return token, None
    return token, frozenset(map(str.lower, settings.hosts))


def _load_token(settings: Settings) -> str | None:
    """Returns the token from MFI_TOKEN or --token-file, or None if neither is set."""
    token = None if settings.token is None else settings.token.get_secret_value()
    if settings.token_file:
        if token:
            raise UsageError("Set either MFI_TOKEN or --token-file, not both.")
        token = Path(settings.token_file).read_text("utf-8-sig", "replace")
    if token is None:
        return None
    token = token.strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise UsageError("The token must be one word of ASCII letters, digits and punctuation.")
    return token


def _is_loopback(host: str) -> bool:
    if host in ("localhost", "127.0.0.1"):
        return True
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False

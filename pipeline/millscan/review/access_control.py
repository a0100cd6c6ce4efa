"""Host, origin and token checks for the review server."""

import hmac
import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import quote, urlencode, urlsplit

from flask import Flask, abort, current_app, redirect, request
from werkzeug import Response

from millscan.core.errors import ConfigError

MIN_TOKEN_LENGTH = 16
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
        "frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return `host` as an IP address, or None if it is not a literal address."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    address = _parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


class AccessController:
    """A request filter that checks the Host header, the origin of writes, and the access token.

    Args:
        host: The host name or IP address that the server binds.
        token: The access token. None or an empty string disables authentication.
        allowed_hosts: Additional host names to accept in the Host header.

    Raises:
        ConfigError: `token` is shorter than `MIN_TOKEN_LENGTH`, or it is missing although `host`
            is not a loopback address or `allowed_hosts` is not empty.
    """

    def __init__(self, host: str, token: str | None, allowed_hosts: Iterable[str] = ()) -> None:
        self._token, self._allowed_hosts = token, {name.lower() for name in allowed_hosts}
        self._is_exposed = not is_loopback(host)
        if (self._is_exposed or self._allowed_hosts) and not token:
            raise ConfigError(
                "Serving to other machines requires a token. Set MILLSCAN_TOKEN to a secret of "
                f"at least {MIN_TOKEN_LENGTH} characters."
            )
        if token and len(token) < MIN_TOKEN_LENGTH:
            raise ConfigError(
                f"The token in MILLSCAN_TOKEN must have at least {MIN_TOKEN_LENGTH} characters."
            )
        if self._is_exposed:
            self._allowed_hosts |= {host.lower(), socket.gethostname().lower()}

    @property
    def has_token(self) -> bool:
        """Whether authentication is enabled."""
        return bool(self._token)

    def init_app(self, app: Flask) -> None:
        """Register the request checks, the security headers and the sign-out route on `app`."""
        app.before_request(self._authorize_request)
        app.after_request(_add_security_headers)
        app.post("/sign-out", endpoint="sign_out")(_sign_out)

    def _authorize_request(self) -> Response | None:
        """Abort with 403 for a disallowed host or a cross-origin change, then check any token.

        Returns None to let the request proceed, or the response that authentication sends instead.
        """
        # DNS rebinding: another site can resolve its own host name to this server. A literal IP
        # address cannot be rebound.
        hostname = urlsplit(f"//{request.host}").hostname or ""
        if not (
            is_loopback(hostname)
            or hostname in self._allowed_hosts
            or (self._is_exposed and _parse_ip_address(hostname))
        ):
            abort(403, "This host name is not allowed. Start the server with --name to allow it.")
        if request.method not in {"GET", "HEAD"}:
            origin = request.headers.get("Origin")
            is_cross_origin = request.headers.get("Sec-Fetch-Site") in {"cross-site", "same-site"}
            if is_cross_origin or (
                origin is not None and origin.partition("://")[2] != request.host
            ):
                abort(403, "Cross-origin changes are not allowed. Use this server's own pages.")
        return self._authenticate_request(self._token) if self._token else None

    def _authenticate_request(self, token: str) -> Response | None:
        """Exchange a `token` parameter for a cookie, or else require the cookie or a bearer token.

        Returns:
            A redirect that sets the cookie, or None if the request may proceed.
        """
        cookie_value = hmac.new(token.encode(), b"cookie", "sha256").hexdigest()
        bearer_token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if _matches_secret(request.values.get("token", ""), token):
            query_string = urlencode([pair for pair in request.args.items() if pair[0] != "token"])
            allows_get = "GET" in current_app.create_url_adapter(request).allowed_methods()  # type: ignore[union-attr]
            response = redirect(
                f"{quote(request.path) if allows_get else '/'}?{query_string}".rstrip("?"), 303
            )
            response.set_cookie(_get_cookie_name(), cookie_value, httponly=True, samesite="Lax")
            return response
        if not (
            _matches_secret(request.cookies.get(_get_cookie_name(), ""), cookie_value)
            or _matches_secret(bearer_token, token)
        ):
            is_incorrect = "token" in request.values
            abort(401, "The token is incorrect." if is_incorrect else "Enter the access token.")
        return None


def _get_cookie_name() -> str:
    """Return a name that includes the port, since browsers share cookies among a host's ports."""
    return f"millscan-token-{urlsplit(f'//{request.host}').port or 0}"


def _sign_out() -> Response:
    """Return a redirect to `/` that deletes the authentication cookie."""
    response = redirect("/", 303)
    response.delete_cookie(_get_cookie_name())
    return response


def _matches_secret(provided_value: str, secret: str) -> bool:
    """Return whether the two strings are equal, in constant time."""
    return hmac.compare_digest(provided_value.encode(), secret.encode())


def _add_security_headers(response: Response) -> Response:
    """Set `_SECURITY_HEADERS` on `response`, and `Cache-Control: no-store` unless it has one."""
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response

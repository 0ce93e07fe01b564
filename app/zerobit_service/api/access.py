"""Authorisation: API keys, and the Host and Origin checks of a service without keys."""

import hashlib
import ipaddress
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from zerobit_service.api_keys import ApiKey
from zerobit_service.contract.request import Permission
from zerobit_service.errors import Forbidden, Unauthorized

API_KEY_SCOPE_KEY = "zerobit.key"  # the ASGI scope key of the request's ApiKey
_PUBLIC_KEY = ApiKey(None, "", Permission.PUBLIC, frozenset())  # of a route that needs no key
_ANONYMOUS_KEY = ApiKey(None, "", Permission.WRITE)  # of a service without keys


def require_permission[Endpoint](permission: Permission, is_direct: bool = False) -> Callable[[Endpoint], Endpoint]:
    """Declare the permission that an endpoint requires.

    `is_direct` declares that its only parameter is the request, so RequestMiddleware may call it without the router.
    """

    def mark_endpoint(endpoint: Endpoint) -> Endpoint:
        vars(endpoint).update(permission=permission, is_direct=is_direct)
        return endpoint

    return mark_endpoint


def get_required_permission(route: object, method: str) -> Permission:
    """Return the declared permission of `route`. The default depends on `method`, and is never PUBLIC."""
    default_permission = Permission.READ if method in ("GET", "HEAD") else Permission.WRITE
    return getattr(getattr(route, "endpoint", None), "permission", default_permission)


def _hash_key(key: bytes) -> bytes:
    """Keys are looked up by digest, so that lookup time reveals nothing about them."""
    return hashlib.sha256(key).digest()


@lru_cache(64)
def _is_safe_from_dns_rebinding(hostname: str) -> bool:
    """Whether `hostname` is an IP address or a local name, which a third party's DNS cannot resolve to this server."""
    try:
        ipaddress.ip_address(hostname.strip("[]"))
    except ValueError:
        return "." not in hostname or hostname.endswith(".localhost")
    return True


class AccessPolicy:
    def __init__(self, keys: Iterable[ApiKey], allowed_hosts: Iterable[str]) -> None:
        """`allowed_hosts` applies only if `keys` is empty."""
        self._key_by_digest = {_hash_key(key.secret.encode()): key for key in keys}
        self._allowed_hosts = {host.lower() for host in allowed_hosts}

    def authorize_request(self, raw_headers: Iterable[tuple[bytes, bytes]], permission: Permission) -> ApiKey:
        """Return the request's key, or raise Unauthorized or Forbidden unless the headers grant `permission`."""
        if permission is Permission.PUBLIC:
            return _PUBLIC_KEY
        headers = dict(raw_headers)
        if not self._key_by_digest:
            self._check_origin(headers)
            return _ANONYMOUS_KEY
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        key = self._key_by_digest.get(_hash_key(secret.strip())) if scheme.lower() == b"bearer" else None
        if key is None:
            raise Unauthorized("Send a valid API key in the header `Authorization: Bearer KEY`.")
        if permission.value > key.permission.value:
            if key.permission is Permission.READ:
                raise Forbidden("This key is read-only. Use a read-write key to change the catalog.")
            raise Forbidden("This key may only read and label. Use a key with the role administer.")
        return key

    def _check_origin(self, headers: Mapping[bytes, bytes]) -> None:
        """Reject DNS rebinding and cross-origin requests. Without keys, only browser-set headers identify them."""
        host = headers.get(b"host", b"").decode("latin-1").lower()
        hostname = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if hostname not in self._allowed_hosts and not _is_safe_from_dns_rebinding(hostname):
            raise Forbidden("A service without keys accepts only local host names. Set a key, or pass --allowed-host.")
        origin = headers.get(b"origin")
        is_cross_origin = origin is not None and origin.decode("latin-1").lower().partition("://")[2] != host
        if is_cross_origin or headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin"):
            raise Forbidden("A page from another origin may not use a service that has no keys.")

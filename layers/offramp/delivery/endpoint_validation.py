"""Prevents server-side request forgery: a customer's endpoint must not resolve into the service's network."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from offramp.errors import Code, OfframpError

Resolver = Callable[[str], Sequence[str]]

_NAT64_NETWORK = ip_network("64:ff9b::/96")
_IPV6_UNICAST_NETWORK = ip_network("2000::/3")
# Some Python versions classify these as global. The IPv6 networks tunnel to an IPv4 address that the sender chooses.
_BLOCKED_NETWORKS = [ip_network(cidr) for cidr in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16")]


def resolve_host(host: str) -> list[str]:
    """Return the IP addresses of `host` from the system resolver."""
    return [str(socket_address[0]) for *_, socket_address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


@dataclass(frozen=True)
class EndpointValidator:
    allow_loopback: bool
    resolver: Resolver = resolve_host

    def validate_url(self, url: str) -> None:
        """Validate the host of `url` if it is an IP address or localhost. Performs no DNS lookup."""
        host = urlsplit(url).hostname or ""
        try:
            address = ip_address("127.0.0.1" if host == "localhost" else host)
        except ValueError:
            return
        self._validate_address(url, address)

    def resolve_addresses(self, url: str) -> Sequence[str]:
        """Return the validated IP addresses of `url`. Connect only to these: a second lookup may return others."""
        host = urlsplit(url).hostname or ""
        try:
            addresses = self.resolver(host)
        except (OSError, UnicodeError):
            raise OfframpError(
                Code.STORE_UNAVAILABLE,
                f"The host name {host} could not be resolved. Check the endpoint and the region.",
                store_code="NameNotResolved",
            ) from None
        for address in addresses:
            self._validate_address(url, ip_address(address))
        return addresses

    def _validate_address(self, url: str, address: IPv4Address | IPv6Address) -> None:
        if self.allow_loopback and address.is_loopback:
            return
        url_parts = urlsplit(url)
        if url_parts.scheme != "https" or not _is_public(address):
            # The message omits `address`, which would disclose the vendor's network to a customer.
            raise OfframpError(
                Code.ENDPOINT_REFUSED,
                f"{url_parts.scheme}://{url_parts.netloc} is not a public HTTPS address. "
                "Enter an endpoint that can be reached from the internet.",
                store_code="EndpointNotPublic",
            )


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if address in _NAT64_NETWORK:  # DNS64 returns such an address for an IPv4-only store
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _IPV6_UNICAST_NETWORK:
        return False
    is_blocked = any(address in network for network in _BLOCKED_NETWORKS)
    return address.is_global and not address.is_multicast and not is_blocked

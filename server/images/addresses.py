"""Which addresses a request may make the server connect to."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

Network = IPv4Network | IPv6Network

NAT64 = IPv6Network("64:ff9b::/96")
AZURE_HOST = IPv4Address("168.63.129.16")
"""Public by the registry, but it reaches the machine's own host."""


def is_allowed(text: str, private_networks: Iterable[Network] = ()) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):  # one that wraps an IPv4 address leads there
        translated = IPv4Address(address.packed[-4:]) if address in NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    special = address.is_multicast or address.is_reserved or address == AZURE_HOST
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    return (address.is_global and not special and not site_local) or any(address in net for net in private_networks)

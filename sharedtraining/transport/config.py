"""Where the coordinator listens, and how long each side waits."""

import ipaddress
from dataclasses import dataclass

from sharedtraining.errors import require_count, require_positive


@dataclass(frozen=True)
class TransportConfig:
    """Network settings. The defaults suit a cluster whose executors reach the driver as Spark itself does.

    Attributes:
        topology: "star", "mesh" or "multicast". By default a mesh, and a star where workers cannot reach each other.
        controller_address: The name or IP address at which executors reach the driver.
        network_mask: Or a network such as "10.1.0.0/16", to use the driver's address in it.
        port: A port, or an inclusive `(first, last)` range. By default any free port. Workers in a mesh use it too.
        connect_timeout: Seconds for which a worker tries to reach the coordinator.
        heartbeat_timeout: Seconds after which a frozen or cut-off process is dropped. Heartbeats are answered by a
            thread of their own, so a slow step does not count.
        slot_timeout: Seconds to wait for a missing worker before the data goes to those that are there.
        multicast_group: The group's address, `multicast_port` its port, and `multicast_ttl` the routers it may cross.
        multicast_interface: The driver's IP address to send from; by default the one that executors connect to.
        mtu: The largest IP packet that the network carries whole.
    """

    topology: str | None = None
    controller_address: str | None = None
    network_mask: str | None = None
    port: int | tuple[int, int] | None = None
    connect_timeout: float = 15.0
    heartbeat_timeout: float = 30.0
    slot_timeout: float = 30.0
    multicast_group: str = "239.255.77.77"
    multicast_port: int = 59876
    multicast_ttl: int = 1
    multicast_interface: str | None = None
    mtu: int = 1500

    def __post_init__(self) -> None:
        if self.topology not in (None, "star", "mesh", "multicast"):
            raise ValueError(f"topology must be 'star', 'mesh' or 'multicast', not {self.topology!r}")
        if not _address("multicast_group", self.multicast_group).is_multicast:
            raise ValueError(f"multicast_group must be from 224.0.0.0 to 239.255.255.255, not {self.multicast_group}")
        if self.multicast_interface is not None:
            _address("multicast_interface", self.multicast_interface)
        for name, least, most in (("multicast_port", 1, 65535), ("multicast_ttl", 1, 255), ("mtu", 576, 65535)):
            require_count(name, getattr(self, name), least)
            require_positive(name, getattr(self, name), most)
        for name in ("connect_timeout", "heartbeat_timeout", "slot_timeout"):
            require_positive(name, getattr(self, name))
        if self.network_mask is not None:
            if self.controller_address is not None:
                raise ValueError("set controller_address or network_mask, not both")
            try:
                ipaddress.IPv4Network(self.network_mask, strict=False)
            except ValueError as error:
                raise ValueError(f"network_mask must look like '10.1.0.0/16': {error}") from None
        if not self.ports or self.ports.start < 0 or self.ports.stop > 65536:
            raise ValueError(f"port must be a port number or a (first, last) range of them, not {self.port!r}")

    @property
    def ports(self) -> range:
        """The ports to try in order; zero lets the system choose."""
        match self.port or 0:
            case int(port):
                return range(port, port + 1)
            case [int(first), int(last)]:
                return range(first, last + 1)
        return range(0)


def _address(name: str, text: str) -> ipaddress.IPv4Address:
    try:
        return ipaddress.IPv4Address(text)
    except ValueError:
        raise ValueError(f"{name} must be an IPv4 address, not {text!r}") from None

"""Hosts on a simulated switch, whose links have a speed and a delay. Needs root.

Each host is a network namespace with the kernel's own TCP. Its packets pass through a process that holds each one back
for as long as the sender's link, the way and the receiver's link would.
"""

import contextlib
import fcntl
import heapq
import itertools
import os
import select
import struct
import subprocess
import time
import uuid

from sharedtraining.testing.hosts import inside
from sharedtraining.testing.processes import FORKS

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 60_000  # Few packets, so that carrying them takes little of the two cores.


class Switch:
    """Host 0 is the driver's. `bytes` has each link's traffic, both ways together."""

    def __init__(self, count: int, bits_per_second: float, round_trip: float):
        self._names = [f"st-{uuid.uuid4().hex[:6]}-{host}" for host in range(count)]
        self.bytes, ready = FORKS.RawArray("q", count), FORKS.Event()
        self._byte_seconds = FORKS.RawValue("d", 8 / bits_per_second)
        with contextlib.ExitStack() as stack:
            for name in self._names:
                subprocess.run(["ip", "netns", "add", name], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            process = FORKS.Process(
                target=_carry, args=(self._names, self._byte_seconds, round_trip / 2, self.bytes, ready)
            )
            process.start()
            stack.callback(process.kill)
            assert ready.wait(60)
            self._stack = stack.pop_all()

    def __enter__(self) -> "Switch":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def set_rate(self, bits_per_second: float) -> None:
        self._byte_seconds.value = 8 / bits_per_second

    def ip(self, host: int) -> str:
        return f"10.77.0.{host + 1}"

    def path(self, host: int) -> str:
        return f"/run/netns/{self._names[host]}"


def _open_link(name: str, host: int) -> int:
    with inside(f"/run/netns/{name}"):
        link = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(link, _TUNSETIFF, struct.pack("16sH", b"eth0", _TUN_WITHOUT_HEADER))
        # In slowed time, TCP would take every pause for idleness or loss.
        for setting in ("tcp_slow_start_after_idle", "tcp_early_retrans"):
            with open(f"/proc/sys/net/ipv4/{setting}", "w") as file:
                file.write("0")
    commands = [
        f"link set eth0 mtu {_MTU} txqueuelen 10000 up",
        "link set lo up",
        f"addr add 10.77.0.{host + 1}/32 dev eth0",
        "route add 10.77.0.0/24 dev eth0 rto_min 60s initcwnd 100 initrwnd 100 congctl reno",
    ]
    subprocess.run(["ip", "-n", name, "-batch", "-"], input="\n".join(commands), text=True, check=True)
    return link


def _carry(names: list[str], byte_seconds, delay: float, counts, ready) -> None:
    os.nice(-10)
    links = [_open_link(name, host) for host, name in enumerate(names)]
    sending, receiving, order = [0.0] * len(links), [0.0] * len(links), itertools.count()
    events: list[tuple[float, int, bool, int, bytes]] = []
    ready.set()
    while True:
        wait = max(0.0, events[0][0] - time.monotonic()) if events else None
        for link in select.select(links, [], [], wait)[0]:
            source = links.index(link)
            with contextlib.suppress(BlockingIOError):
                while packet := os.read(link, _MTU):
                    if packet[0] >> 4 == 4 and 0 <= (target := packet[19] - 1) < len(links):
                        start = max(sending[source], time.monotonic())
                        sending[source] = start + len(packet) * byte_seconds.value
                        counts[source] += len(packet)
                        heapq.heappush(events, (start + delay, next(order), False, target, packet))
        while events and events[0][0] <= time.monotonic():
            due, _, has_arrived, target, packet = heapq.heappop(events)
            if has_arrived:
                os.write(links[target], packet)
                counts[target] += len(packet)
            else:  # Its first bit has reached the receiver's link, which takes packets in that order.
                receiving[target] = max(receiving[target], due) + len(packet) * byte_seconds.value
                heapq.heappush(events, (receiving[target], next(order), True, target, packet))

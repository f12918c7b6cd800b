"""The `torch.distributed` stores through which the ranks of a process group find each other."""

import ipaddress
import os
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

# Ranks wait for each other while the slowest generates, loads or saves. A short timeout would fail the ranks that
# wait, and could not tell slow from stuck, so detecting stalls is left to the watchdog.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class StoreAddress:
    """The location of a rendezvous store: a file, or a TCP address and port.

    Ranks on one machine use a file, since PyTorch's TCP store asks DNS for its peers' names.
    """

    file: Path | None = None
    address: str = ""
    port: int = 0

    @property
    def url(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"file://{self.file}" if self.file else f"tcp://{host}:{self.port}"

    def connect(self, size: int) -> dist.Store:
        """Connects to the store as one of `size` processes."""
        store = dist.FileStore(str(self.file), size) if self.file else dist.TCPStore(self.address, self.port)
        store.set_timeout(COLLECTIVE_TIMEOUT)
        return store


class Rendezvous:
    """Creates rendezvous stores in this process, and keeps them open until `close`."""

    def __init__(self, address: str, session_id: str) -> None:
        self.address = address
        self.session_id = session_id
        self._files: list[Path] = []
        self._stores: list[dist.Store] = []

    def open(self, addresses: list[str]) -> StoreAddress:
        """Creates a store that processes at all of `addresses` can reach, and returns its location."""
        if len(set(addresses)) == 1 or all(map(_is_loopback, addresses)):
            handle, file = tempfile.mkstemp(prefix=f"lookonce-ranks-{self.session_id}")
            os.close(handle)
            self._files.append(Path(file))
            return StoreAddress(Path(file))
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        listener = socket.create_server((self.address, 0), family=family)
        port = listener.getsockname()[1]
        self._stores.append(
            dist.TCPStore(
                self.address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        )
        return StoreAddress(address=self.address, port=port)

    def close(self) -> None:
        self._stores.clear()
        for file in self._files:
            file.unlink(missing_ok=True)


def choose_interface(address: str) -> None:
    """Points Gloo at the network interface that has `address`, and NCCL too if that is loopback.

    By default, Gloo would go by the host's name, which often resolves to loopback, and NCCL would avoid loopback.
    """
    is_local = _is_loopback(address)
    for interface, addresses in psutil.net_if_addrs().items():
        if ("127.0.0.1" if is_local else address) in (entry.address for entry in addresses):
            for library in ("GLOO", "NCCL") if is_local else ("GLOO",):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # A node may be known by its name.
        return address == "localhost"

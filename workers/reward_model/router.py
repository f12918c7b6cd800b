"""Puts several replicas of a server behind one address."""

import asyncio
import contextlib
import socket
import threading

Endpoint = tuple[str, int]  # A host and a port.


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class Router:
    """A TCP proxy on a thread of its own, which gives each new connection to the replica that has the fewest."""

    def __init__(self, host: str, replicas: list[Endpoint]) -> None:
        self._connections = dict.fromkeys(replicas, 0)
        listener = socket.create_server((host, 0), family=address_family(host))
        self.endpoint: Endpoint = (host, listener.getsockname()[1])
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), name="router", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closed.set)
            self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            server = await asyncio.start_server(self._forward, sock=listener, backlog=socket.SOMAXCONN)
            await self._closed.wait()
            server.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # It cancels the connections that are left.
            runner.run(serve())

    async def _forward(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        replica = min(self._connections, key=self._connections.__getitem__)
        # The replica moves to the end, so that those with equally many connections take turns.
        self._connections[replica] = self._connections.pop(replica) + 1
        with contextlib.closing(to_client), contextlib.suppress(OSError, asyncio.CancelledError):
            from_replica, to_replica = await asyncio.open_connection(*replica)
            await asyncio.gather(_copy(from_client, to_replica), _copy(from_replica, to_client))
        self._connections[replica] -= 1


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer):
        while block := await reader.read(2**16):
            writer.write(block)
            await writer.drain()

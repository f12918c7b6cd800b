"""Watches the processes of a run."""

import contextlib
import ipaddress
import json
import re
import shutil

import psutil
import pytest

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def workers_of(folder):
    return json.loads((folder / "manifest.json").read_text())["workers"]


def assert_all_ended(workers):
    alive = [psutil.Process(worker["pid"]) for worker in workers if psutil.pid_exists(worker["pid"])]
    _, left = psutil.wait_procs(alive, timeout=30)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


@contextlib.contextmanager
def staying_on_loopback(folder):
    """Gives the words to put before a command."""
    trace, calls = folder / "trace", "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
    yield ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", trace]
    found = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', trace.read_text())
    addresses = {ipaddress.ip_address((v4 or v6).removeprefix("::ffff:")) for v4, v6 in found}
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []

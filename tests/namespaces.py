"""Looking into a network namespace from outside it."""

import contextlib
import ipaddress
import os
import re
import shutil
import struct
from pathlib import Path

import psutil

from support import wait_until

_LISTENING, _UNCONNECTED = "0A", "07"


def namespace_entered_by(process):
    wait_until(lambda: _namespace_of(process.pid) != _namespace_of(os.getpid()))
    return _namespace_of(process.pid)


def processes_in(namespace):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if _namespace_of(process.pid) == namespace and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def listeners(namespace):
    """The address of each listening TCP or UDP socket, with its process's command line."""
    found = set()
    for process in processes_in(namespace):
        with contextlib.suppress(OSError, psutil.Error):
            folder, command = Path(f"/proc/{process.pid}"), " ".join(process.cmdline())
            own = {str(link.readlink()) for link in folder.glob("fd/*")}
            tables = [*folder.glob("net/tcp*"), *folder.glob("net/udp*")]
            for line in (line for table in tables for line in table.read_text().splitlines()[1:]):
                _, local, _, state, *_, inode = line.split()[:10]
                if state in (_LISTENING, _UNCONNECTED) and f"socket:[{inode}]" in own:
                    found.add((_address(local.partition(":")[0]), command))
    return found


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def watched(isolated):
    """Words that run a command in isolation, and leave a record for `assert_stayed_inside`."""
    script = '"$@"; status=$?; cat /proc/net/snmp /proc/net/snmp6 > counters; exit $status'
    trace = ["strace", "-fqq", "--seccomp-bpf", "-etrace=connect,sendto,sendmmsg", "-otrace"]
    return [*isolated, "sh", "-c", script, "-", *trace * bool(shutil.which("strace"))]


def assert_stayed_inside(folder):
    """Returns the port and address of each contact, or None without strace."""
    assert _undelivered((folder / "counters").read_text()) == 0
    if not shutil.which("strace"):
        return None
    contacts = re.findall(r'_port=htons\((\d+)\)[^"]*"([^"]+)"', (folder / "trace").read_text())
    assert all(is_loopback(ip) and port != "53" for port, ip in contacts)
    return contacts


def _undelivered(counters):
    """Of /proc/net/snmp and snmp6: the tries at an address with no route, or at a resolver."""
    rows = [line.split() for line in counters.splitlines()]
    counts = {row[0]: row[1] for row in rows if len(row) == 2}  # IPv6's come one to a line
    for protocol in ("Ip:", "Udp:"):
        names, values = (row for row in rows if row[0] == protocol)
        counts |= dict(zip(names, values, strict=True))
    in_ipv6 = int(counts.get("Ip6OutNoRoutes", 0)) + int(counts.get("Udp6NoPorts", 0))
    return int(counts["OutNoRoutes"]) + int(counts["NoPorts"]) + in_ipv6


def _namespace_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def _address(digits):
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))

"""Runs a command where nothing can leave the machine, and reports what it tried to reach."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest

_OWN = "192.0.2.1"  # without an address besides 127.0.0.1, some look-ups would give up before they are seen
# The namespace has loopback alone. A name service's socket is a file, and would still lead out, so /run is covered.
_SEAL = f"""
ip link set lo up && ip address add {_OWN}/32 dev lo && mount -t tmpfs none /run &&
for file in hosts nsswitch.conf; do mount --bind "$0/$file" "/etc/$file" || exit; done && exec "$@"
"""
_ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\)[^}]*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')
_DNS = 53


def tried_outside(command, folder, environment=None):
    """Its processes' system calls that name another machine, or that ask for a name to be looked up."""
    (folder / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n::1 localhost\n")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
    # When the first process of a PID namespace ends, all the others do.
    sealed = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    sealed += ["sh", "-c", _SEAL, folder]
    has_tools = sys.platform == "linux" and all(map(shutil.which, ("unshare", "ip", "strace")))
    if not has_tools or subprocess.run([*sealed, "true"], check=False).returncode:
        pytest.skip("It needs strace, and the right to make namespaces.")
    calls = folder / "calls"
    traced = ["strace", "--daemonize", "--follow-forks", "--seccomp-bpf", "--trace=connect,sendto,sendmmsg"]
    traced += ["--output", calls]
    # A proxy on loopback would hide where a request is going.
    inherited = {name: value for name, value in os.environ.items() if not re.search("(?i)^ray_|_proxy$", name)}
    given = inherited | {"HOME": str(folder), "HF_HUB_OFFLINE": "1"} | (environment or {})
    done = subprocess.run([*sealed, *traced, *command], env=given, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    lines = calls.read_text().splitlines()
    named = [(line, int(port), host) for line in lines for port, host in _ADDRESS.findall(line)]
    assert named, "Not even its connections to itself were seen."
    return [line for line, port, host in named if port == _DNS or not _is_own(host)]


def _is_own(host):
    address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    return address.is_loopback or address.is_unspecified or str(address) == _OWN

"""Environment variables, which configure Prefect, Ray and their child processes."""

import os
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


@contextmanager
def set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables `values` within the block."""
    previous_values = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def bypass_proxy_for_loopback() -> None:
    """Add the loopback hosts to `no_proxy` permanently, since Prefect's threads may reconnect after a flow ends."""
    proxies = urllib.request.getproxies()
    bypassed_hosts = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if not proxies:
        return
    for scheme, address in proxies.items():
        # macOS's system proxy is ignored once `no_proxy` is set. httpx rejects GNOME's socks:// even if it is unused.
        os.environ[f"{scheme}_proxy"] = address.replace("socks://", "socks5://")
    hosts = "*" if "*" in bypassed_hosts else ",".join(dict.fromkeys([*bypassed_hosts, *_LOOPBACK_HOSTS]))
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)

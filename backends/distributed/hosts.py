"""Which machine each rank runs on, from `--shards` or from a hostfile in MLX's format."""

import ipaddress
import shlex
import sys
from pathlib import Path
from typing import Annotated

import msgspec

from mlx_driver.utils.hub.model_files import failing_as, load_error
from mlx_driver.utils.settings import Settings

MAX_RANKS = 64
LOOPBACK = "127.0.0.1"
# Nobody is there to type a password, and a terminal would alter the bytes.
_SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "--"]


class Host(msgspec.Struct):
    ssh: str
    ips: Annotated[list[str], msgspec.Meta(min_length=1)]

    @property
    def machine(self) -> str | None:
        """Its name for ssh, or None for this machine."""
        return None if self.ssh in (LOOPBACK, "localhost") else self.ssh

    def command(self) -> list[str]:
        follower = [sys.executable, "-P", "-m", "mlx_driver.rank"]
        return [*_SSH, self.machine, shlex.join(follower)] if self.machine else follower


class Cluster(msgspec.Struct):
    """The first host is this machine, whatever it is called."""

    hosts: list[Host]
    backend: str = ""
    envs: list[Annotated[str, msgspec.Meta(pattern=r"^\w+=")]] = []

    def sharers(self, rank: int) -> int:
        """How many ranks run on the machine of `rank`."""
        machines = [None if h.ssh == self.hosts[0].ssh else h.machine for h in self.hosts]
        return machines.count(machines[rank])


def _read(path: Path) -> Cluster:
    with failing_as(f"--hostfile {path}"):
        text = path.read_text("utf-8-sig")
        found: Cluster | list[Host] = msgspec.json.decode(text, type=Cluster | list[Host])
        cluster = found if isinstance(found, Cluster) else Cluster(found)
        if cluster.backend not in ("", "ring"):
            raise ValueError(f"only the ring backend is supported, not {cluster.backend!r}")
        if len({len(host.ips) for host in cluster.hosts}) != 1:
            raise ValueError("it needs hosts, each with the same number of ips")
        for ip in (ip for host in cluster.hosts for ip in host.ips):
            if ipaddress.IPv4Address(ip).is_unspecified:
                raise ValueError(f"{ip} is not the address of one machine")
    return cluster


def cluster_of(settings: Settings) -> Cluster | None:
    """None when one process runs the whole model."""
    cluster = _read(settings.hostfile) if settings.hostfile else None
    count = len(cluster.hosts) if cluster else settings.shards or 1
    if count > MAX_RANKS:
        raise load_error(f"{count} ranks are more than the limit of {MAX_RANKS}")
    if count == 1:
        return None
    return cluster or Cluster([Host(LOOPBACK, [LOOPBACK])] * count)

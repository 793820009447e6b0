"""Joins the metrics of a service's processes, so that one scrape has them all."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import aiohttp
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from raftsched.addresses import Address
from raftsched.node.network.certificate import NodeCertificate

# Prometheus waits ten seconds by default, and one stuck process must not fail the whole scrape.
FETCH_S = 6


@dataclass(frozen=True)
class ServiceMetrics:
    ports: Sequence[Address]  # each process's own HTTP port
    host: str  # a name that the certificate has
    certificate: NodeCertificate | None

    async def exposition(self, authorization: str) -> bytes:
        headers = {"Authorization": authorization, "Host": "localhost"}
        timeout = aiohttp.ClientTimeout(FETCH_S)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            pages = await asyncio.gather(*(self._fetch(session, port) for port in self.ports))
        # Parsing many processes' pages would hold up the node's heartbeats.
        return await asyncio.to_thread(joined, pages)

    async def _fetch(self, session: aiohttp.ClientSession, port: Address) -> str | None:
        tls = self.certificate and self.certificate.dialling
        try:
            async with session.get(
                f"{'https' if tls else 'http'}://{port}/metrics",
                ssl=tls or True,
                server_hostname=self.host if tls else None,
                raise_for_status=True,
            ) as response:
                return await response.text()
        except (aiohttp.ClientError, TimeoutError):
            return None


def joined(pages: Sequence[str | None]) -> bytes:
    """One page, in which each sample has the label `process`. None stands for a silent process."""
    up = GaugeMetricFamily(
        "raftsched_process_up", "Whether the process answered this scrape.", labels=["process"]
    )
    families: dict[str, Metric] = {up.name: up}
    for number, page in enumerate(pages, 1):
        up.add_metric([str(number)], page is not None)
        for family in text_string_to_metric_families(page or ""):
            for sample in family.samples:
                sample.labels["process"] = str(number)
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    registry = CollectorRegistry()
    registry.register(_Collected(families.values()))
    return generate_latest(registry)


@dataclass(eq=False)
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families

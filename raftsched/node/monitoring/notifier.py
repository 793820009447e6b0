"""A duty of the catalog's leader: it calls each webhook until that has taken its notices."""

import asyncio
import hmac
from datetime import UTC, datetime

from msgspec import json

from raftsched.concurrency import Signal, Tasks
from raftsched.core.catalog.alerts import WEBHOOKS, Alert, NoteCall, Webhook, notices_after
from raftsched.core.catalog.records import Reader
from raftsched.errors import Unavailable
from raftsched.limits import SECOND_US
from raftsched.node.group import Group
from raftsched.node.proposals import Proposals

NOTICES_A_CALL = 100
FIRST_RETRY_S = 1
LONGEST_RETRY_S = 60
SIGNATURE_HEADER = "Raftsched-Signature"


class Notifier:
    def __init__(self, group: Group, proposals: Proposals, tasks: Tasks) -> None:
        self._group = group
        self._proposals = proposals
        self._tasks = tasks
        self._served: set[str] = set()
        self.news = Signal()

    async def run(self) -> None:
        """Each is served apart, so that one that is down holds up no other."""
        while True:
            for (name,), _ in self._reader().scan(WEBHOOKS):
                if name not in self._served:
                    self._served.add(name)
                    self._tasks.spawn(self._serve(name))
            await self.news.wait()

    async def _serve(self, name: str) -> None:
        retry_s = FIRST_RETRY_S
        while (webhook := self._reader().get(WEBHOOKS, (name,))) is not None:
            if not (notices := notices_after(self._reader(), webhook.delivered, NOTICES_A_CALL)):
                await self.news.wait()
                continue
            own = [(number, each) for number, each in notices if each.only_for in ("", name)]
            if error := await self._call(webhook, own) if own else "":
                if error != webhook.error:
                    await self._proposals.commit(NoteCall(name, 0, error))
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, LONGEST_RETRY_S)
            else:
                await self._proposals.commit(NoteCall(name, notices[-1][0], ""))
                retry_s = FIRST_RETRY_S
        self._served.remove(name)

    async def _call(self, webhook: Webhook, notices: list[tuple[int, Alert]]) -> str:
        """Returns what went wrong."""
        host = self._group.host
        body, headers = (
            _body(host.topology.map.cluster_id, notices),
            {"Content-Type": "application/json"},
        )
        if webhook.secret:
            headers[SIGNATURE_HEADER] = (
                f"sha256={hmac.digest(webhook.secret.encode(), body, 'sha256').hex()}"
            )
        try:
            await host.env.post(webhook.url, headers, body)
        except Unavailable as error:
            return error.message
        return ""

    def _reader(self) -> Reader:
        return Reader(self._group.store, 0)


def _body(cluster_id: str, notices: list[tuple[int, Alert]]) -> bytes:
    lines, alerts = [], []
    for number, alert in notices:
        status, is_of_queue = "resolved" if alert.is_resolved else "firing", bool(alert.tenant)
        about = (
            f" in queue {alert.subject} of tenant {alert.tenant}"
            if is_of_queue
            else alert.subject and f" on node {alert.subject}"
        )
        lines.append(f"[{status}] {alert.kind}{about}: {alert.summary}")
        alerts.append(
            {
                "notice": number,
                "status": status,
                "kind": alert.kind,
                "tenant": alert.tenant or None,
                "queue": alert.subject if is_of_queue else None,
                "node_id": None if is_of_queue else alert.subject or None,
                "summary": alert.summary,
                "start_time": datetime.fromtimestamp(alert.start_us // SECOND_US, UTC),
            }
        )
    return json.encode({"cluster_id": cluster_id, "text": "\n".join(lines), "alerts": alerts})

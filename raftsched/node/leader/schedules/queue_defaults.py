"""Applies a queue's default task options to the runs that schedules create in it."""

from msgspec import msgpack, structs

from raftsched.core.catalog.settings import QUEUES
from raftsched.core.schedules.records import ScheduleRecord, decode_definition
from raftsched.core.tasks.defaults import NO_DEFAULTS, CopyDefaults
from raftsched.core.tasks.spec import decode_spec
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys


class QueueDefaults:
    """The defaults for one round of planning.

    The default jitter goes into the plan. The other defaults are copied into the log ahead of it,
    since the state machine may not read the settings. While the node has no settings, runs are
    still made, with the defaults that were copied last.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._definitions: dict[bytes, bytes] = {}
        self._wanted: dict[bytes, bytes | None] = {}

    def definition(self, encoded: bytes) -> bytes:
        """The definition with its queue's default jitter. It is for planning, and is not stored."""
        if encoded not in self._definitions:
            self._definitions[encoded] = self._look_up(encoded)
        return self._definitions[encoded]

    def schedule(self, stored: ScheduleRecord) -> ScheduleRecord:
        """The schedule with its queue's default jitter. It is for planning, and is not stored."""
        planned = self.definition(stored.definition)
        return (
            stored if planned == stored.definition else structs.replace(stored, definition=planned)
        )

    async def copy(self, proposals: Proposals) -> None:
        """Commits the defaults of the queues that were looked up, where the stored ones differ."""
        copied = self._group.store.get_many(list(self._wanted))
        pairs = zip(self._wanted.items(), copied, strict=True)
        if outdated := {key: wanted for (key, wanted), old in pairs if wanted != old}:
            await proposals.commit(CopyDefaults(outdated))

    def _look_up(self, encoded: bytes) -> bytes:
        settings, definition = self._group.host.settings, decode_definition(encoded)
        if not settings.is_loaded:
            return encoded
        spec = decode_spec(definition.spec)
        queue = settings.of(QUEUES).get((spec.tenant, spec.queue))
        defaults = queue.defaults if queue else NO_DEFAULTS
        self._wanted[keys.queue_defaults(spec.tenant, spec.queue)] = (
            None if defaults == NO_DEFAULTS else msgpack.encode(defaults)
        )
        if defaults.jitter_us is None or definition.jitter_us is not None:
            return encoded
        return structs.replace(definition, jitter_us=defaults.jitter_us).encode()

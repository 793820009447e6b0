"""Keeps the cluster's schedules and workflows in step with those that an app declares.

A release is one version of an app's declarations, identified by their digest. Every worker reports
its release, and the cluster answers whether that release is in force (see `core/catalog/apps.py`).
Only then does the worker put them, so an old worker cannot undo a deploy.
"""

import copy
import hashlib
import logging
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote, unquote

from raftsched import limits
from raftsched.client.clients import Client
from raftsched.client.schedules import new_schedule
from raftsched.client.schedules.new_schedule import NewSchedule
from raftsched.client.schedules.records import PutScheduleResult, Schedule
from raftsched.client.settings import Settings
from raftsched.client.transport import steps
from raftsched.client.workflows import new_workflow
from raftsched.client.workflows.new_workflow import NewWorkflow
from raftsched.client.workflows.records import PutWorkflowResult
from raftsched.errors import (
    NotFound,
    PermissionDenied,
    QuotaExceeded,
    RaftschedError,
    VersionConflict,
)
from raftsched.v1 import app_service_pb2 as pb
from raftsched.worker.application import Application, exists_unimported
from raftsched.worker.handler import Handler, hooks_of

TRY_S = 3
REPORT_EVERY_S = 5

# The source that an App gives its declarations. It is stored as `app:NAME MODULE`.
_DECLARED = "app"
_RETIRED = "retired: "
_SUPERSEDED = {
    pb.RELEASE_STATE_SUPERSEDED: (
        "the schedules and workflows of app %s stay as a later release put them; if this is a"
        " rollback, this worker's take over once that release's workers have gone"
    ),
    pb.RELEASE_STATE_LEFT_BEHIND: (
        "the schedules and workflows of app %s are those of a later release, which has no workers"
        " now; to roll them back at once, restart one worker of this release"
    ),
}

_log = logging.getLogger("raftsched.worker")


def put_declared(client: Client, app: Application, *, dry_run: bool = False) -> None:
    """Put the app's workflows and schedules, without asking which release is in force."""
    _put(client, app.workflows.values(), app.schedules.values(), dry_run=dry_run)


@contextmanager
def declared(
    settings: Settings, app: Application, should_stop: Callable[[], bool]
) -> Iterator[None]:
    """Put the app's declarations if its release is in force, and report it throughout the block.

    An app that declares nothing reports too, since its last declaration may have just been removed,
    but its worker does not wait for that.
    """
    with Client(
        **settings.arguments, timeout=TRY_S, codec=hooks_of(app.handlers.values()).codec
    ) as client:
        release, ended = Release(client, app), threading.Event()
        while (app.schedules or app.workflows) and not should_stop():
            try:
                release.start()
                break
            except RaftschedError as error:
                if not error.retryable:
                    raise
                _log.warning("cannot put the app's schedules yet: %s", error.message)
        reporter = threading.Thread(
            target=_keep_reporting, args=(release, ended), name="raftsched-release", daemon=True
        )
        reporter.start()
        try:
            yield
        finally:
            ended.set()
    reporter.join()  # Closing the client has ended any call that it was making.


def _keep_reporting(release: "Release", ended: threading.Event) -> None:
    logged = ""
    while not ended.wait(REPORT_EVERY_S if release.has_tried else 0):
        try:
            release.report()
        except RaftschedError as error:
            # A token that is refused its first report may not change schedules at all, so stop. One
            # that was refused only some change must keep reporting, or its release would seem to
            # have gone.
            if isinstance(error, PermissionDenied) and not release.is_known:
                return
            # An unreachable cluster is not logged here, since the link logs it already.
            if release.is_known and not (
                error.retryable or ended.is_set() or logged == error.message
            ):
                _log.warning("cannot bring the app's schedules up to date: %s", error.message)
                logged = error.message
        except ValueError:  # gRPC raises this if the worker ends and closes the channel mid-call.
            if not ended.is_set():
                raise


class Release:
    """Reports one worker's release, and puts or retires declarations as the cluster answers."""

    def __init__(self, client: Client, app: Application) -> None:
        self._client = client
        self._app = app
        self._digest = _digest_of_declarations(app)
        self._name = ""  # the app's, once the cluster has told it
        self._state = pb.RELEASE_STATE_UNSPECIFIED
        self._has_put = False  # since the release last came into force
        self.has_tried = False

    @property
    def is_known(self) -> bool:
        return bool(self._name)

    def start(self) -> None:
        """Check the declarations and make the first report. Raises if one is refused."""
        # A release that cannot be put must not supersede one that works.
        try:
            put_declared(self._client, self._app, dry_run=True)
        except QuotaExceeded:
            # A release that the cluster has seen supersedes nothing by starting, and may have
            # nothing to put. If it has, the real put meets the quota.
            if not any(map(self._is_release_of, self._possible_app_names())):
                raise
        try:
            self.report()
        except RaftschedError as error:
            if error.retryable or self.is_known:
                raise
            # Until its upgrade is complete, a cluster cannot keep track of releases.
            _log.warning("putting the app's schedules whatever their release: %s", error.message)
            put_declared(self._client, self._app)

    def report(self) -> None:
        """Tell the cluster that this worker runs, and do what its answer asks."""
        self.has_tried = True
        before, self._state = self._state, self._send()
        if self._state in _SUPERSEDED:
            self._has_put = False
            should_log = self._state == pb.RELEASE_STATE_LEFT_BEHIND or not before
            if should_log and self._state != before:
                _log.warning(_SUPERSEDED[self._state], self._name)
            return
        if not self._has_put:
            _put(self._client, self._workflows(), self._schedules())
            if self._state != pb.RELEASE_STATE_CURRENT:
                self._resume_retired()
            self._has_put = True
        if self._state == pb.RELEASE_STATE_FINISHING:
            self._finish_rollout()
            self._state = self._send(has_finished=True)

    def _send(self, *, has_finished: bool = False) -> pb.ReleaseState.ValueType:
        request = pb.ReportReleaseRequest(
            app=self._name or self._app.name or "",
            release=self._digest,
            start=None if self.is_known else _traits_of(self._app),
            has_finished=has_finished,
        )
        try:
            response = steps.run(self._client.operations._report_release(request))
        except NotFound:  # It was given up for gone, or the cluster restored from an older backup.
            if not self.is_known:
                raise
            self._name, self._has_put = "", False
            return self._send()
        self._name = response.app
        return response.state

    def _possible_app_names(self) -> list[str]:
        """The app's own name, or else the name of each app that has stored a declaration."""
        if self._app.name:
            return [self._app.name]
        prefix = f"{_DECLARED}:"
        sources = [
            *(each.definition.options["source"] for each in self._client.schedules(source=prefix)),
            *(each.definition.source for each in self._client.workflows()),
        ]
        owners = {each.partition(" ")[0] for each in sources if each and each.startswith(prefix)}
        return sorted(owner.removeprefix(prefix) for owner in owners)

    def _is_release_of(self, app_name: str) -> bool:
        """Ask with a report that has no `start`, which cannot register a new release."""
        request = pb.ReportReleaseRequest(app=app_name, release=self._digest)
        try:
            steps.run(self._client.operations._report_release(request))
        except RaftschedError as error:
            if error.retryable:
                raise
            return False
        return True

    def _source(self, kind: str, name: str) -> str:
        module = quote(self._app.declared_in.get((kind, name), ""))
        return f"{_DECLARED}:{self._name} {module}"[: limits.MAX_ID_BYTES].rstrip()

    def _is_ours(self, source: str | None) -> bool:
        """Whether this app owns the declaration. One that was taken over has another source."""
        return (source or "").partition(" ")[0] in (f"{_DECLARED}:{self._name}", _DECLARED)

    def _schedules(self) -> Iterator[NewSchedule]:
        for schedule in map(copy.copy, self._app.schedules.values()):
            if schedule.options.get("source") == _DECLARED:
                source = self._source("schedule", schedule.name)
                schedule.options = schedule.options | {"source": source}
            yield schedule

    def _workflows(self) -> Iterator[NewWorkflow]:
        for workflow in map(copy.copy, self._app.workflows.values()):
            workflow.source = self._source("workflow", workflow.name)
            yield workflow

    def _resume_retired(self) -> None:
        for name in self._app.schedules:
            with suppress(NotFound, VersionConflict):
                self._resume_if_retired(self._client.get_schedule(name))

    def _resume_if_retired(self, schedule: Schedule) -> None:
        """Resume a schedule that a deploy retired, but not one that a person paused."""
        if (schedule.pause_reason or "").startswith(_RETIRED):
            self._client.resume_schedule(schedule.name, expected_version=schedule.version)

    def _finish_rollout(self) -> None:
        """Undo what older workers put at the last moment, and retire what is no longer declared."""
        client, app = self._client, self._app
        schedules = {
            each.name: each
            for each in client.schedules(source=f"{_DECLARED}:")
            if self._is_ours(each.definition.options.get("source"))
        }
        workflows = {each.name: each for each in client.workflows()}
        foreign = {n for n, each in workflows.items() if not self._is_ours(each.definition.source)}
        _put(
            client,
            (each for each in self._workflows() if each.name not in foreign),
            (each for each in self._schedules() if each.name in schedules),
        )
        why = f"{_RETIRED}the workers of app {self._name} no longer declare it"
        for name, schedule in schedules.items():
            with suppress(NotFound, VersionConflict):
                if name in app.schedules:
                    self._resume_if_retired(schedule)
                elif schedule.state == "ACTIVE" and _was_removed(
                    schedule.definition.options["source"]
                ):
                    client.pause_schedule(name, expected_version=schedule.version, reason=why)
                    _log.warning("paused schedule %s, %s", name, why)
        for name, workflow in workflows.items():
            if name in app.workflows or name in foreign:
                continue
            if _was_removed(workflow.definition.source):
                with suppress(NotFound, VersionConflict):
                    client.delete_workflow(name, expected_version=workflow.version, reason=why)
                    _log.warning("deleted workflow %s, %s", name, why)


def _was_removed(source: str | None) -> bool:
    """Whether a stored declaration that this worker lacks was removed from the code.

    It was not if its module still exists, since another entry module may import it. If its source
    names no app, nothing is known, and the answer is also no.
    """
    owner, _, module = (source or "").partition(" ")
    return owner != _DECLARED and not (module and exists_unimported(unquote(module)))


def _put(
    client: Client,
    workflows: Iterable[NewWorkflow],
    schedules: Iterable[NewSchedule],
    *,
    dry_run: bool = False,
) -> None:
    """Put the declarations, workflows first, since a schedule may start one."""
    _raise_first("workflow", client.put_workflows(workflows, dry_run=dry_run))
    _raise_first("schedule", client.put_schedules(schedules, dry_run=dry_run))


def _raise_first(kind: str, results: Iterable[PutScheduleResult | PutWorkflowResult]) -> None:
    for result in results:
        if (error := result.error) is not None:
            raise type(error)(f"{kind} {result.name!r}: {error.message}", error.reason)


def _digest_of_declarations(app: Application) -> str:
    schedules = map(new_schedule.definition_of, app.schedules.values())
    workflows = map(new_workflow.definition_of, app.workflows.values())
    parts = (each.SerializeToString(deterministic=True) for each in (*schedules, *workflows))
    digest, codec = _digest(parts), hooks_of(app.handlers.values()).codec
    if codec is None:
        return digest
    # A plain digest would let a reader test guesses at a payload, and would not change with the
    # key. But with a codec whose output varies, every worker would seem to be a new release.
    encoded = codec.encode(digest.encode())
    return _digest([encoded]) if encoded == codec.encode(digest.encode()) else digest


def _traits_of(app: Application) -> pb.AppTraits:
    own = [each for each in app.handlers.values() if not _is_built_in(each)]
    handlers = [f"{each.queue} {each.name}".encode() for each in own]
    names = [*handlers, *(name.encode() for name in (*app.schedules, *app.workflows))]
    return pb.AppTraits(
        module=re.sub(r"[^\w.]", "_", app.module, flags=re.ASCII)[: limits.MAX_APP_MODULE_BYTES],
        handlers_digest=_digest(handlers or [app.module.encode()]),
        name_hashes=sorted(set(map(zlib.crc32, names)))[: limits.MAX_APP_NAME_HASHES],
    )


def _is_built_in(handler: Handler) -> bool:
    """Any worker may serve the built-in handlers, so they do not help to identify its app."""
    return type(handler.function).__module__.startswith("raftsched.worker.builtin.")


def _digest(parts: Iterable[bytes]) -> str:
    """Hash the parts, regardless of their order."""
    digests = sorted(hashlib.blake2b(part).digest() for part in parts)
    return hashlib.blake2b(b"".join(digests), digest_size=16).hexdigest()

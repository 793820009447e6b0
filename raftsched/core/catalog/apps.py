"""Which release of each app is in force, so that a rolling deploy only ever moves forwards.

A release is one version of all that an app declares. One that the cluster has not seen takes over
at once. One that has been superseded takes over again only by a rollback: a worker of it is
started as the later release goes, and its workers are then the only ones that report for a while.
It needs no such start if the later release only came and went, as a laptop or a failed canary does.
Time counts only while a release keeps reporting, so nothing changes when workers, or the catalog
itself, are merely down.
"""

from enum import IntEnum

from msgspec import Struct

from raftsched import limits
from raftsched.core.catalog.records import CatalogCommand, Edit, RecordKind
from raftsched.errors import NotFound

# Workers report every five seconds, and one report in each such period is enough to store.
_STORE_EVERY_US = 4 * limits.SECOND_US
_LONGEST_GAP_US = 15 * limits.SECOND_US
# How long a release must have been the only one that reports.
ALONE_US = 30 * limits.SECOND_US
# An older worker that started longer than this before the later ones went is no rollback.
ROLLBACK_WITHIN_US = limits.HOUR_US
# A release that was never rolled out, and ran for less than an hour, is given up after ten minutes.
BRIEF_US = limits.HOUR_US
ABANDONED_US = 10 * limits.MINUTE_US
_MAX_RELEASES = 100
_MAX_APPS = 250  # in a tenant


class ReleaseState(IntEnum):
    """The numbers are those of the public API, which says what each means."""

    CURRENT = 1
    ROLLING_OUT = 2
    FINISHING = 3
    SUPERSEDED = 4
    LEFT_BEHIND = 5


class AppTraits(Struct, frozen=True):
    """What identifies an app that was given no name."""

    module: str
    handlers_digest: str
    name_hashes: tuple[int, ...]

    def likeness(self, other: "AppTraits") -> float:
        """From 0 to 1. Many apps have a module called `tasks`, and many share a library's handlers,
        so neither is enough alone. Workers with the very same handlers are interchangeable."""
        if self.handlers_digest == other.handlers_digest:
            return 1
        fewest = min(len(self.name_hashes), len(other.name_hashes))
        if self.module != other.module or not fewest:
            return 0
        return len(set(self.name_hashes).intersection(other.name_hashes)) / fewest


class Release(Struct, omit_defaults=True):
    """One version of an app's declarations, and when its workers have been reporting."""

    digest: str
    first_seen_us: int = 0
    reporting_since_us: int = 0  # without a gap
    reported_us: int = 0
    restarted_us: int = 0  # when a worker of it last started, since it was superseded
    was_rolled_out: bool = False  # At some time, all of the app's workers ran this release.

    @property
    def was_brief(self) -> bool:
        return not self.was_rolled_out and self.reported_us - self.first_seen_us < BRIEF_US


class App(Struct, omit_defaults=True):
    releases: list[Release]  # The last is in force.
    traits: AppTraits | None = None  # of that release; None if the app has a name of its own
    started_us: int = 0  # when a worker last started, to the hour
    is_settled: bool = False  # The last rollout is over, and no other release has reported since.


APPS = RecordKind("app", App, cached=False)  # by (tenant, app)


class Reported(Struct, array_like=True):
    app: str
    state: ReleaseState
    has_changed: bool  # If not, the report need not go into the log.


class ReportRelease(CatalogCommand[Reported], tag="app.report"):
    """A worker's periodic report of the release that it runs. Answers with that release's state."""

    tenant: str
    app: str  # If empty, the app is recognised by the traits in `start`.
    release: str
    start: AppTraits | None = None
    has_finished: bool = False

    @property
    def since_format(self) -> int:
        return 2

    def apply(self, edit: Edit) -> Reported:
        name = self.app or self._recognise(edit)
        app = edit.get(APPS, (self.tenant, name))
        if self.start is not None:
            if app is None:
                self._make_room(edit)
            app = app or App([])
            self._note_start(app, edit.now_us)
        release = None if app is None else _release_of(app, self.release)
        if app is None or release is None:
            raise NotFound(f"the cluster does not know this release of app {name!r}")
        state = _record_report(app, release, edit.now_us)
        if state is ReleaseState.FINISHING and self.has_finished:
            app.is_settled, state = True, ReleaseState.CURRENT
            release.was_rolled_out = True
            for each in app.releases:
                each.reporting_since_us = each.reported_us = each.restarted_us = 0
        if self.start is not None and not self.app and release.digest == app.releases[-1].digest:
            app.traits = self.start
        edit.put(APPS, (self.tenant, name), app)
        return Reported(name, state, has_changed=bool(edit.changes))

    def _recognise(self, edit: Edit) -> str:
        """The name of the app that is most like this one, or else a new name."""
        traits = self.start
        assert traits is not None, "the gateway requires a name or the traits"
        likenesses = (
            (traits.likeness(app.traits), app.traits.module == traits.module, name)
            for (_, name), app in edit.scan(APPS, (self.tenant,))
            if app.traits is not None
        )
        likeness, _, name = max(likenesses, default=(0, False, ""))
        return name if likeness > 0.5 else f"{traits.module}-{traits.handlers_digest[:8]}"

    def _make_room(self, edit: Edit) -> None:
        """Forget the app that started longest ago, if the tenant has too many.

        That retires nothing: its workers, if it has any, announce it again.
        """
        if edit.count(APPS, self.tenant) >= _MAX_APPS:
            apps = edit.scan(APPS, (self.tenant,))
            edit.delete(APPS, min(apps, key=lambda pair: pair[1].started_us)[0])

    def _note_start(self, app: App, now_us: int) -> None:
        app.started_us = now_us - now_us % limits.HOUR_US
        if (release := _release_of(app, self.release)) is None:
            _put_in_force(app, Release(self.release, first_seen_us=now_us))
        elif release is not app.releases[-1]:
            release.restarted_us = now_us


def _release_of(app: App, digest: str) -> Release | None:
    return next((release for release in app.releases if release.digest == digest), None)


def _put_in_force(app: App, release: Release) -> None:
    for each in app.releases:
        each.restarted_us = 0
    others = [each for each in app.releases if each is not release]
    app.releases, app.is_settled = [*others, release][-_MAX_RELEASES:], False


def _record_report(app: App, release: Release, now_us: int) -> ReleaseState:
    """Record a report and return the release's state. This may carry out a rollback."""
    is_in_force = release is app.releases[-1]
    if is_in_force and app.is_settled:
        return ReleaseState.CURRENT
    app.is_settled = False
    # A clock that has been set back breaks the run of reports, as a gap does.
    gap_us = abs(now_us - release.reported_us)
    if gap_us > _LONGEST_GAP_US:
        release.reporting_since_us = now_us
    if gap_us >= _STORE_EVERY_US:
        release.reported_us = now_us
    others_us = [each.reported_us for each in app.releases if each is not release]
    alone_us = now_us - max([release.reporting_since_us, *others_us])
    if alone_us < ALONE_US:
        return ReleaseState.ROLLING_OUT if is_in_force else ReleaseState.SUPERSEDED
    if not is_in_force:
        later = app.releases[app.releases.index(release) + 1 :]
        is_rollback = release.restarted_us > max(0, later[-1].reported_us - ROLLBACK_WITHIN_US)
        is_abandoned = alone_us >= ABANDONED_US and all(each.was_brief for each in later)
        if not (is_rollback or is_abandoned):
            return ReleaseState.LEFT_BEHIND
        # The later release's deploy may only have stalled. Forget it, so that it counts as new and
        # takes over again if its workers return.
        while app.releases[-1] is not release and not app.releases[-1].was_rolled_out:
            app.releases.pop()
        _put_in_force(app, release)
    return ReleaseState.FINISHING

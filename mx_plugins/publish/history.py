"""What became of a run's snapshots. The coordinator writes it, and it is read under the coordinator's lock."""

from mx_plugins.publish.versions import UNFREED, Snapshot, State, Version

SNAPSHOTS_KEPT = 1024


class History:
    """The latest version of each recent snapshot, and the counts of skips and failures."""

    def __init__(self) -> None:
        self.last_good: Version | None = None
        """The newest version that has been READY, as it was then."""
        self.skips = 0
        self.last_skip = ""
        self.failures = 0
        self.last_failure = ""
        self._untold: list[Version] = []
        self._latest: dict[int, Version] = {}
        self._count = 0
        self._rising_from = 0
        """The first snapshot since steps last failed to rise. Earlier ones are stale, whatever their step."""

    @property
    def last(self) -> Version | None:
        """Of the last snapshot that was started."""
        return self._latest.get(self._count)

    def find(self, number: int) -> Version | None:
        return self._latest.get(number)

    def next_snapshot(self, step: int) -> Snapshot:
        previous = self.last
        self._count += 1
        if previous and previous.step >= step and not previous.error:
            self._rising_from = self._count
        self._latest.pop(self._count - SNAPSHOTS_KEPT, None)
        return Snapshot(self._count, step)

    def record(self, version: Version) -> None:
        known = self._latest.get(version.number)
        # A snapshot's former version is still being freed when its next one is offered.
        former = known and known.version_id != version.version_id and version.state in (*UNFREED, State.FREED)
        if version.number > self._count - SNAPSHOTS_KEPT and not former:
            self._latest[version.number] = version

    def note_good(self, version: Version) -> bool:
        """Returns whether it is the newest."""
        if self.is_superseded(version):
            return False
        self.last_good = version
        return True

    def is_superseded(self, version: Version) -> bool:
        return self.last_good is not None and self.last_good.number > version.number

    def is_recent(self, snapshot: Snapshot, step: int) -> bool:
        """Whether it has the weights of `step` or later."""
        return snapshot.step >= step and snapshot.number >= self._rising_from

    def recent_errors(self, step: int) -> list[str]:
        return [each.error for each in self._latest.values() if each.error and self.is_recent(each.snapshot, step)]

    def note_skip(self, step: int, reason: str) -> None:
        self.skips += 1
        self.last_skip = f"step {step}: {reason}"

    def note_failure(self, version: Version) -> None:
        self.failures += 1
        self.last_failure = f"step {version.step}: {version.error}"
        self._untold.append(version)

    def take_failures(self, but_not: int) -> list[str]:
        """Those that the ranks have not been told of, in words, other than that of one snapshot."""
        untold = [version for version in self._untold if version.number != but_not]
        self._untold = [version for version in self._untold if version.number == but_not]
        return [f"step {version.step} was not published: {version.error}" for version in untold]

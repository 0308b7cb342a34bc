"""Times how long each host that has open runs has been silent.

Only the sidecar's own uptime counts: while it is stopped or frozen, no host can be heard.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from runtrace.contract.labels import label
from runtrace.contract.model import Report

_MAX_HOSTS = 100_000


@dataclass
class Silence:
    since: int = field(default_factory=time.time_ns)
    seconds: float = 0


class SilenceWatch:
    """Any thread may call it: each change is one operation on a dict."""

    def __init__(self, instances: Iterable[str]) -> None:
        self._silences = {instance: Silence() for instance in instances}

    def expect(self, instance: str, *, is_live: bool) -> None:
        """The host has an open run."""
        is_known = instance in self._silences
        if is_live if is_known else len(self._silences) < _MAX_HOSTS:
            self._silences[instance] = Silence()

    def hear(self, report: Report) -> None:
        # A host with nothing open or queued will never end what is open here: that was dropped.
        instance = label(report.instance)
        if instance in self._silences and (report.open_runs or report.queued):
            self._silences[instance] = Silence()

    def advance(self, seconds: float) -> None:
        for silence in self._silences.copy().values():
            silence.seconds += seconds

    def silent_for(self, seconds: float) -> dict[str, Silence]:
        return {key: each for key, each in self._silences.copy().items() if each.seconds >= seconds}

    def forget(self, instance: str) -> None:
        self._silences.pop(instance, None)

"""Joins a resumed run to the paused one, though a runtime's saved state holds none of our ids."""

from runtrace.contract.ids import SAMPLED, parse_traceparent
from runtrace.plugin.tracker import Bounded
from runtrace.recorder.lineage import Place
from runtrace.recorder.spans import Run


class Pauses:
    """Both keys come from the runtime's saved state, so any process can work them out.

    `key` names one pause. Another process cannot find the paused run's trace from it, so it starts
    a trace that follows from the key, and the paused run links ahead to that.

    `pause_key` is exported on both runs. It stays the same if the resumed run pauses again.
    """

    def __init__(self) -> None:
        self._places = Bounded[Place](10_000)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def note(self, run: Run, key: str, pause_key: str) -> None:
        run.set(pauseKey=pause_key)
        place = self._places.keep(key, run.place())
        if place.root_run_id != key or place.continued:
            run.link("may_resume_in", run_id=key)

    def resume(self, run: Run, key: str, pause_key: str) -> None:
        """Call as early as can be: a run whose place is final only gets the link."""
        paused = self._places.pop(key, None)
        rejoin(run, paused or key, pause_key)


def rejoin(run: Run, paused: Place | str, pause_key: str) -> None:
    """A run under another, or in a request that is traced, stays there and only gets a link."""
    run.set(pauseKey=pause_key)
    if isinstance(paused, Place):
        run.link("resumes", traceparent=paused.traceparent())
    request = parse_traceparent(run.continued)
    if not (run.has_parent or (request and request.flags & SAMPLED)):
        run.move(paused)

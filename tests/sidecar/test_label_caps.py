import time
from contextlib import closing

from runtrace.contract.labels import IDLE_SECONDS, OVERFLOW
from runtrace.contract.refusals import LossKind
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.ledger import MAX_SERVICES
from runtrace_sidecar.metrics.series import Family
from runtrace_sidecar.processors.accounting import Sum
from tests.support.runs import a_run, a_span

INVALID = LossKind("failed", "sidecar", "invalid")


def test_500_agents_on_10_models_fit_and_no_flood_of_codes_blinds_the_context_alert(new_sidecar):
    sidecar, usage = new_sidecar(), {"inputTokens": 1}
    calls = [a_span(kind="model", model={"model": f"m{n}"}, usage=usage) for n in range(10)]
    for code in "ABCD":
        sidecar.send([a_run(agentName=f"a{n}", code=code, spans=calls) for n in range(500)])
    metrics = sidecar.metrics()
    assert OVERFLOW not in metrics.text
    assert len(metrics.series("tokens_total")) == 5000

    sidecar.send([a_run(code=f"E{n}") for n in range(5000)])
    sidecar.send(a_run(status="failed", code="ContextWindowExceededError"))
    assert sidecar.metrics()("last_run_code_timestamp_seconds", code="CONTEXT_BUDGET_EXCEEDED") > 0


def test_only_an_idle_series_makes_way():
    family = Family(Sum, "service name", 2)
    for at, names in ((0, "ab"), (10, "ac"), (IDLE_SECONDS + 5, "d")):
        family.merge("s", [((name,), Sum(1)) for name in names], at)
    assert {name: cell.value for (_, name), cell in family.cells().items()} == {
        "a": 2,
        "d": 1,
        OVERFLOW: 1,
    }


def test_dead_services_make_way_and_their_losses_still_count(tmp_path):
    with closing(Journal(tmp_path, 2**26)) as journal, journal.database.counting() as ledger:
        for number in range(MAX_SERVICES):
            ledger.lose(INVALID, f"preview-{number}", Amount(1, 1))
        assert ledger.service("checkout") == OVERFLOW
    with closing(Journal(tmp_path, 2**26)) as journal:
        with journal.database.counting() as ledger:
            assert ledger.service("checkout") == "checkout"
        assert sum(each.amount.runs for each in journal.counters.losses()) == MAX_SERVICES
        assert journal.counters.lost(INVALID, OVERFLOW).last_at > time.time() - 60

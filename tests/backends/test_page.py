"""The page, in headless Chromium, on real traffic."""

import json
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.backend import Reply
from tests.support.runs import a_run, a_span, recorded, some_runs
from tests.support.sidecar import runtrace

pytestmark = pytest.mark.backends
expect.set_options(timeout=15_000)


def query(page):
    return {key: value for key, [value] in parse_qs(urlsplit(page.url).query).items()}


def row(page, text):
    return page.get_by_role("treeitem").filter(has_text=text)


def test_from_empty_to_a_live_tree_and_its_download(page, new_sidecar, backend):
    sidecar = new_sidecar("--trace-url", "http://127.0.0.1:1/trace/{traceId}", backend=backend)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    policy = page.goto(sidecar.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self'; style-src 'self'")
    expect(page.locator("#welcome")).to_contain_text(f'Plugin(endpoint="{sidecar.grpc}")')
    expect(page.locator("#destination")).to_contain_text(backend.url)

    trace_id = runtrace("demo", "--to", sidecar.url).stdout.split()[1]
    expect(page.locator("#counters")).to_contain_text("exported6")
    page.get_by_role("link", name="refunds").click()
    expect(page.locator("#trace-head")).to_contain_text(
        "22 spans · 11,500 in · 745 out · 0.02183 USD"
    )
    expect(row(page, "policy-researcher")).to_contain_text("compacted 9,000 → 2,500")
    expect(row(page, "lookup_order")).to_contain_text(["failed: TimeoutError", "attempt 2"])
    row(page, "track_parcel").click()
    expect(page.locator("#span")).to_contain_text("error.typeCarrierUnavailable")
    backend_link = page.get_by_role("link", name="Open in backend")
    expect(backend_link).to_have_attribute("href", f"http://127.0.0.1:1/trace/{trace_id}")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    resources = json.loads(download.value.path().read_text())["resourceSpans"]
    assert sum(len(each["scopeSpans"][0]["spans"]) for each in resources) == 22
    page.reload()
    expect(page.locator("#trace-head")).to_contain_text(trace_id)
    assert all(url.removeprefix("blob:").startswith(sidecar.url) for url in requested)


def test_filters_and_paging_live_in_the_url(page, new_sidecar):
    sidecar, runs = new_sidecar(), page.locator("#runs a")
    special = a_run(agentName="odd one", kind="team", status="failed", sessionId="s")
    sidecar.send(special, service="other"), sidecar.send(some_runs(59))
    page.goto(sidecar.url)
    expect(page.locator("#destination")).to_contain_text("Embedded mode")
    expect(runs).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(runs).to_have_count(10)
    page.go_back()
    trace_id = sidecar.get("/v1/runs", kind="team")["runs"][0]["traceId"]
    filters = [("service", "other"), ("kind", "team"), ("name", "odd one"), ("session", "s")]
    for name, value in (*filters, ("id", special["runId"]), ("id", trace_id)):
        page.locator(f"[name={name}]").fill(value)
        expect(runs).to_have_count(1)
        assert query(page) == {name: value}
        page.locator(f"[name={name}]").fill("")
        expect(runs).to_have_count(50)
    page.get_by_label("Status").select_option("failed")
    page.reload()
    expect(runs).to_contain_text(["odd one"])
    page.get_by_label("Delivery").select_option("pending")
    expect(page.locator("#paging")).to_have_text("No runs match.")
    page.goto(f"{sidecar.url}/?run=unknown")
    expect(page.locator("#hint")).to_contain_text("no run or trace with that id")


def test_health_and_retry_behind_the_admin_token(page, new_sidecar, backend, new_plugin):
    backend.behaviour = lambda body: Reply(401)
    sidecar = new_sidecar("--admin-token", "s3cret", backend=backend, start=False)
    plugin = new_plugin(sidecar.grpc, "shop", max_queued=2)
    plugin.run("still open")
    for run in some_runs(5, agentName="poison"):
        plugin.export(run)
    page.goto(sidecar.start().url)
    for token in ("wrong", "s3cret"):
        expect(page.locator("#problem")).to_contain_text("--admin-token")
        page.get_by_label("Admin token").fill(token)
        page.keyboard.press("Enter")
    expect(page.locator("#counters")).to_have_text("exported0pending2failed0dropped3")
    expect(page.locator("#problem")).to_contain_text("refused the credentials")
    backend.behaviour = lambda body: Reply(400) if b"poison" in body else None
    expect(page.locator("#counters")).to_have_text("exported0pending0failed2dropped3")
    expect(page.locator("#health-summary")).to_have_text(
        "2 failed at sidecar (backend_rejected) · 3 dropped at plugin (queue_full) · "
        "1 live plugin, 1 open run"
    )
    page.locator("#health-summary").click()
    expect(page.get_by_role("cell", name=re.compile(r"shop \(\w{6}\)"))).to_be_visible()
    backend.heal()
    page.get_by_role("button", name="Retry 2 failed").click()
    expect(page.locator("#counters")).to_contain_text("exported2")
    expect(page.locator("#retry, #problem").locator("visible=true")).to_have_count(0)
    assert "s3cret" not in page.url
    sidecar.kill()
    expect(page.locator("#problem")).to_have_text("The sidecar does not answer.")


def test_an_open_run_shows_as_running_until_it_ends(page, new_sidecar, new_plugin):
    sidecar = new_sidecar()
    with new_plugin(sidecar.grpc).run("stuck") as agent:
        agent.tool("search").end()
        with agent.tool("hangs"):
            page.goto(sidecar.url)
            expect(page.locator("#runs")).to_contain_text(re.compile("stuck.*running"))
            page.get_by_role("link", name="stuck").click()
            expect(row(page, "hangs")).to_contain_text("running")
            expect(row(page, "search")).not_to_contain_text("running")
    expect(row(page, "running")).to_have_count(0)
    expect(page.get_by_role("treeitem")).to_have_count(3)


def test_what_is_missing_shows_until_it_arrives(page, new_sidecar):
    sidecar = new_sidecar()
    first, second, *others, coordinator = recorded("workflow-sequential")
    sidecar.send([first, *others])
    page.goto(f"{sidecar.url}/?run={first['runId']}")
    expect(page.get_by_role("treeitem").first).to_contain_text("parent run has not arrived")
    sidecar.send(coordinator)
    row(page, "child run has not arrived").click()
    expect(page.locator("#span")).to_contain_text(second["runId"])
    sidecar.send(second)
    expect(row(page, "has not arrived")).to_have_count(0)


def test_a_days_long_pause_does_not_squash_the_rest(page, new_sidecar):
    sidecar = new_sidecar()
    later = {"startedAt": "2027-01-05T09:00:01.500Z", "endedAt": "2027-01-05T09:00:03Z"}
    pause = {
        "name": "run.paused",
        "timestamp": a_run()["endedAt"],
        "attributes": {"reason": "approval"},
    }
    run = a_run(spans=[a_span(), a_span(**later)], annotations=[pause], endedAt=later["endedAt"])
    sidecar.send(run)
    page.goto(f"{sidecar.url}/?run={run['runId']}")
    expect(page.locator("#axis .break")).to_have_text("⋯ 3 d ⋯")
    expect(row(page, "support")).to_contain_text("waited for approval")
    whole, *parts = page.eval_on_selector_all(".bar", "bars => bars.map((bar) => bar.offsetWidth)")
    assert [round(part / whole, 1) for part in parts] == [0.5, 0.5]


def test_5000_spans_by_keyboard_in_a_narrow_window(page, new_sidecar):
    sidecar = new_sidecar()
    sidecar.send([a_run(spans=[a_span(name=f"t{n}") for n in range(4999)]), a_run(agentName="new")])
    page.set_viewport_size({"width": 390, "height": 760})
    page.goto(sidecar.url)
    page.locator("#runs a").first.focus()
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#trace-head")).to_contain_text("5,000 spans")
    for key in ("End", "ArrowUp"):
        page.get_by_role("tree").press(key)
    expect(page.locator("#span h3")).to_have_text("execute_tool t4997")
    expect(row(page, "t4997")).to_be_in_viewport()
    assert page.get_by_role("treeitem").count() < 60
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    expect(page.locator("#counters")).to_be_in_viewport()
    page.get_by_role("link", name="← Runs").click()
    expect(page.locator("#list")).to_be_visible()


def test_health_per_agent_and_component(page, new_sidecar):
    sidecar = new_sidecar()
    table = {"kind": "request", "agentName": "table"}
    sidecar.send(
        [*some_runs(3), a_run(status="failed"), a_run(**table), a_run(code="empty", **table)]
    )
    page.goto(sidecar.url)
    page.get_by_role("link", name="Agents").click()
    cells = page.get_by_role("row").filter(has_text="support").get_by_role("cell")
    expect(cells).to_have_text(
        ["support", "unknown_service", "agent", *"3100", "1.5 s", "≤ 2.5 s", "≤ 2.5 s", ""]
    )
    expect(page.locator("section", has_text="nom components")).to_contain_text("empty 1")
    cells.nth(4).get_by_role("link").click()
    expect(page.locator("#runs a")).to_have_count(1)


def test_markup_in_names_stays_text(page, new_sidecar):
    sidecar, text = new_sidecar(), '<img src=x onerror="document.title=1"></b> a/b?c#d'
    span = a_span(name=text, kind=text, code=text, status="failed")
    sidecar.send(
        a_run(runId=text, agentName=text, kind=text, tags={text: text}, spans=[span]), service=text
    )
    page.goto(sidecar.url)
    page.locator("#runs a").click()
    for part in ("#runs", "#trace-head h2", "#rows", "#span"):
        expect(page.locator(part)).to_contain_text(text)
    page.get_by_role("link", name="Agents").click()
    expect(page.locator("#agents-view")).to_contain_text(text)
    assert (page.locator("img").count(), page.title()) == (0, "runtrace")

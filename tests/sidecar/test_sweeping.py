"""The sidecar's side of the spool, on files that the test writes as a plugin would."""

import json
import os
import time

import pytest

from runtrace.contract import spool
from runtrace.v1 import runtrace_pb2 as pb
from tests.support.runs import a_run, a_span, some_runs
from tests.support.sidecar import runtrace
from tests.support.waiting import free_port, until, web

DAY = 86_400


@pytest.fixture
def root(tmp_path):
    return tmp_path / "spool"


def folder_of(root, address, host="127.0.0.1"):
    return root / spool.tcp_folder_name(host, int(address.rpartition(":")[2]))


def leave(path, data, age=60):
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_suffix(".draft")).write_bytes(data)
    os.utime(draft, (time.time() - age,) * 2)
    return draft.rename(path)


def as_lines(runs, **header):
    return "".join(json.dumps(each) + "\n" for each in ({"service": "s"} | header, *runs)).encode()


def as_envelope(*run_ids):
    runs = [
        pb.RunTrace(run_id=each, name="a", started_at=1, ended_at=2, status=1) for each in run_ids
    ]
    parts = [pb.ExportRequest(service="s"), *(pb.ExportRequest(runs=[run]) for run in runs)]
    return b"".join(each.SerializeToString() for each in parts)


def test_what_is_stale_and_ours_arrives_once_and_every_loss_counts(root, new_sidecar, backend):
    sidecar = new_sidecar("--spool-dir", root, backend=backend, start=False)
    by_grpc, by_http = folder_of(root, sidecar.grpc), folder_of(root, sidecar.url, "localhost")
    many, sent_already = some_runs(1200), a_run()
    loss = {"outcome": "dropped", "stage": "plugin", "reason": "queue_full", "count": 2, "spans": 9}
    ours = [
        leave(by_grpc / "1.pb", as_envelope("a", "b")),
        leave(by_grpc / "2.pb", as_envelope("c", "cut")[:-3]),
        leave(by_grpc / "3.pb", b""),
        leave(by_http / "1.jsonl", as_lines([*many, sent_already, {"runId": "bad"}])),
        leave(by_http / "2.jsonl", as_lines([a_run()])[:-9]),
        leave(by_http / "3.jsonl", as_lines([a_run(spans=[a_span()])]), age=8 * DAY),
        leave(by_http / "4.jsonl", as_lines([], report={"instance": "i", "losses": [loss]})),
    ]
    others = [
        leave(folder_of(root, f":{free_port()}") / "1.pb", as_envelope("elsewhere")),
        leave(folder_of(root, sidecar.grpc, "127.0.0.2") / "1.pb", as_envelope("next-door")),
        leave(by_grpc / "4.pb", as_envelope("in-use"), age=-3600),
    ]
    sidecar.start().send(sent_already)
    until(lambda: not any(file.exists() for file in ours))
    metrics = sidecar.drained()
    assert metrics.losses() == {
        ("dropped", "spool", "cut_short"): 2,
        ("dropped", "spool", "expired"): 1,
        ("dropped", "plugin", "queue_full"): 2,
        ("failed", "sidecar", "invalid"): 1,
    }
    assert (metrics("spans_dropped_total"), metrics("plugin_instances")) == (13, 0)
    expected = ["a", "b", "c", *(run["runId"] for run in (*many, sent_already))]
    assert sorted(backend.run_ids()) == sorted(expected)

    # A stop takes all that is there, but deletes nothing that may still grow.
    assert sidecar.terminate() == 0
    assert sorted(backend.run_ids()) == sorted([*expected, "in-use"])
    assert all(file.exists() for file in others)


def test_a_folder_under_another_address_is_ours_only_once_its_run_has_come(root, new_sidecar):
    sidecar, run = new_sidecar("--spool-dir", root, "--content", "run.input"), a_run()
    folder = folder_of(root, ":80", "proxy")
    leave(folder / "1.jsonl", as_lines([run]), age=-3600)

    def post(run, name):
        return web.post(f"{sidecar.url}/v1/runs", json=run, params={"spool": name}).json()

    assert not post(a_run(), folder.name)["sidecarId"]
    assert not post(run, f"../{root.name}/{folder.name}")["sidecarId"]
    answer = post(run, folder.name)
    assert answer["sidecarId"] == (folder / spool.CLAIM_FILE).read_text()
    assert answer["policy"]["content"] == ["run.input"]

    sidecar.kill()
    left = leave(folder / "2.jsonl", as_lines([a_run()]))
    sidecar.start()
    until(lambda: not left.exists())
    assert sidecar.metrics()("traces_received_total") == 3


def test_an_ending_in_the_spool_saves_a_run_from_being_lost(root, new_sidecar):
    sidecar, run = new_sidecar("--spool-dir", root, "--host-timeout", "1"), a_run()
    ending = run | {"part": {"number": 2, "instance": "i"}}
    leave(folder_of(root, sidecar.url) / "1.jsonl", as_lines([ending]), age=-3600)
    sidecar.send(run | {"status": "running", "part": {"number": 1, "instance": "i"}})
    until(lambda: sidecar.metrics()("runs_total"))
    assert [row["status"] for row in sidecar.get("/v1/runs")["runs"]] == ["completed"]


@pytest.mark.parametrize("harm", ["link", "open"])
def test_a_default_folder_that_is_not_ours_alone_is_refused(harm, tmp_path, new_sidecar):
    default = tmp_path / spool.default_root().name
    if harm == "link":
        default.symlink_to(tmp_path)
    else:
        default.mkdir()
        default.chmod(0o777)
    env = {"TMPDIR": str(tmp_path), "RUNTRACE_SPOOL_DIR": ""}
    sidecar = new_sidecar(env=env)
    assert "cannot use the spool" in sidecar.log
    assert sidecar.send(a_run())["accepted"] == 1
    assert "FIX spool" in runtrace("doctor", *sidecar.arguments(), env=env).stdout

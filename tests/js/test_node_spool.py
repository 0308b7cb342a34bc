"""The spool's folder and files: where they are, their faults, and the plugin's own sweep."""

import json
import os
import resource
import signal
import stat
import sys
import tempfile
import time
from pathlib import Path

import pytest

from runtrace.contract import spool
from tests.support.hosts import spool_folder
from tests.support.runs import a_run, a_span, some_runs
from tests.support.sidecar import SPOOL_DIR, run
from tests.support.waiting import free_port, until

NOBODY = 65534
ONE_RUN = "createPlugin(input ?? {}).export(aRun()); die();"
KILLED = -signal.SIGKILL


def nowhere():
    return f"127.0.0.1:{free_port()}"


def lines_in(folder):
    """Fails on a file that does not end with a whole record."""
    texts = [file.read_text() for file in sorted(folder.glob("*.jsonl"))]
    assert all(text.endswith("\n") for text in texts)
    return [[json.loads(line) for line in text.splitlines()] for text in texts]


def leave(path, runs, age=60, cut=0, **header):
    text = "".join(json.dumps(each) + "\n" for each in ({"service": "left"} | header, *runs))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text[: len(text) - cut])
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_each_destination_has_its_folder(root, start_node):
    # Nothing is sent: the host dies before its first timer.
    source = "for (const endpoint of input) createPlugin({ endpoint }).export(aRun()); die();"
    port = free_port()
    plain = {
        f"http://LocalHost:{port}/": spool.tcp_folder_name("localhost", port),
        f"http://[::1]:{port}": spool.tcp_folder_name("::1", port),
    }
    with_paths = [f"http://localhost:{port}/{path}" for path in "ab"]
    start_node(source, "", [*plain, *with_paths]).end(KILLED)
    names = {folder.name for folder in root.iterdir()}
    assert (len(names), names >= {*plain.values()}) == (4, True)


def test_the_default_folder_is_the_one_that_python_finds(tmp_path, start_node):
    for name in ("temp", "tmp"):
        (tmp_path / name).mkdir()
    env = {"TMPDIR": "missing", "TEMP": "temp", "TMP": "tmp", SPOOL_DIR: ""}
    start_node(ONE_RUN, nowhere(), {"service": "s"}, env, cwd=tmp_path).end(KILLED)
    ask = "from runtrace.contract import spool; print(spool.prepare_root(None), end='')"
    found = Path(run([sys.executable, "-c", ask], env, cwd=tmp_path, check=True).stdout)
    [file] = found.glob("*/*.jsonl")
    assert lines_in(file.parent)[0][0] == {"service": "s"}
    assert [stat.S_IMODE(each.stat().st_mode) for each in (found, file)] == [0o700, 0o600]


def test_a_folder_that_is_open_to_its_group_gets_files_that_are(root, start_node):
    root.mkdir()
    root.chmod(0o2770)
    start_node(ONE_RUN, nowhere(), umask=0o077).end(KILLED)
    [file] = root.glob("*/*.jsonl")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file.parent, file)] == [0o2770, 0o660]


@pytest.mark.parametrize(
    ("options", "env"), [({"spoolDir": False}, {}), ({}, {SPOOL_DIR: "False"})]
)
def test_it_can_be_turned_off(options, env, root, tmp_path, start_node):
    start_node(ONE_RUN, nowhere(), options, env, cwd=tmp_path).end(KILLED)
    assert not list(tmp_path.rglob("*.jsonl"))


@pytest.mark.parametrize("harm", ["link", "open", "another's", "read-only"])
def test_an_unusable_folder_is_said_once_and_memory_does(harm, start_node, stack):
    is_root = os.getuid() == 0
    if harm == "another's" and not is_root:
        pytest.skip("only root can give a folder away")
    # Not under tmp_path, which another user cannot enter.
    with tempfile.TemporaryDirectory() as temporary:
        os.chmod(temporary, 0o755)
        default = Path(temporary, spool.default_root().name)
        env, first = {"TMPDIR": temporary, SPOOL_DIR: ""}, ""
        if harm == "link":
            default.symlink_to(temporary)
        else:
            default.mkdir()
            default.chmod({"open": 0o777, "another's": 0o700, "read-only": 0o555}[harm])
        if harm == "another's":
            os.chown(default, NOBODY, NOBODY)
        if harm == "read-only":
            env[SPOOL_DIR], first = str(default), f"process.setuid({NOBODY});" * is_root
        source = """
            const plugin = createPlugin({ service: input });
            for (const round of [1, 2]) { plugin.export(aRun()); await plugin.flush(); }
            say(counts(plugin));
            await told();
        """
        host = start_node(first + source, stack.sidecar.url, stack.service, env)
        assert host.hear() == [2, 0, 0, 0]
        assert stack.sidecar.metrics()("plugin_spool_failing", service=stack.service) == 1
        host.tell()
        [line] = host.end().splitlines()
        assert "runs cannot wait in the spool" in line
        assert not list(default.glob("*_*"))


def test_the_limit_holds_for_all_processes_and_spares_a_sidecar_that_answers(
    root, start_node, new_sidecar
):
    sidecar = new_sidecar("--spool-dir", "false", start=False)
    source = """
        const plugin = createPlugin({ maxQueuedBytes: 50_000 });
        plugin.export(aRun());
        await plugin.flush({ timeoutMs: input });
        for (let n = 0; n < 30; n++) plugin.export(aRun({ sessionId: 's'.repeat(1000) }));
        await plugin.flush({ timeoutMs: input });
        say(counts(plugin));
        process.exit();
    """
    first, second = (start_node(source, sidecar.url, 500).communicate()[0] for _ in range(2))
    *_, dropped, queued = json.loads(second)
    assert (json.loads(first), dropped + queued) == ([0, 0, 0, 31], 31)
    [folder] = root.iterdir()
    assert dropped > 15
    assert sum(len(lines) - 1 for lines in lines_in(folder)) == 31 + queued
    assert 45_000 < sum(file.stat().st_size for file in folder.iterdir()) < 51_000

    (folder / "of-python.pb").write_bytes(bytes(50_000))
    host = start_node(source, sidecar.start().url, 20_000)
    assert host.hear() == [31, 0, 0, 0]
    assert "is full" in host.end()
    assert sidecar.metrics()("plugin_spool_failing") == 1


def test_a_short_write_leaves_no_half_record(root, start_node):
    source = """
        const plugin = createPlugin();
        for (const [agentName, size] of [['a', 10], ['cut', 5000], ['b', 10]]) {
          plugin.export(aRun({ agentName, sessionId: 's'.repeat(size) }));
          for (const end = Date.now() + 300; Date.now() < end; );
        }
        say(counts(plugin));
        die();
    """

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    host = start_node(source, nowhere(), preexec_fn=limit_file_size)
    assert host.hear() == [0, 0, 0, 3]
    assert "the disk is full" in host.end(KILLED)
    [folder] = root.iterdir()
    assert [[each["agentName"] for each in runs] for _, *runs in lines_in(folder)] == [["a"], ["b"]]


def test_a_host_that_was_frozen_past_its_lease_starts_a_new_file(root, start_node):
    source = """
        const plugin = createPlugin();
        plugin.export(aRun());
        for (const name of fs.readdirSync(input)) fs.unlinkSync(`${input}/${name}`);
        const later = Date.now() + 3000;
        Date.now = () => later;
        plugin.export(aRun({ agentName: 'kept' }));
        die();
    """
    folder = spool_folder(address := nowhere())
    start_node(source, address, str(folder)).end(KILLED)
    [[_, kept]] = lines_in(folder)
    assert kept["agentName"] == "kept"


@pytest.mark.parametrize(
    "ending", ["await plugin.flush(); await told();", ""], ids=["live", "exit"]
)
def test_the_plugin_sweeps_a_folder_that_the_sidecar_cannot_see(
    ending, root, start_node, new_sidecar
):
    sidecar = new_sidecar("--spool-dir", "false", "--max-disk", "8MiB")
    folder = spool_folder(sidecar.url.removeprefix("http://"))
    loss = {"outcome": "dropped", "stage": "plugin", "reason": "queue_full", "count": 2}

    def leave_all():
        return [
            leave(folder / "1.jsonl", too_many),
            leave(folder / "2.jsonl", [whole, {"runId": "bad"}, a_run()], cut=9),
            leave(folder / "3.jsonl", [a_run(spans=[a_span()])], age=8 * 86_400),
            leave(folder / "4.jsonl", [], report={"instance": "i", "losses": [loss]}),
        ]

    too_many, whole = some_runs(300, spans=9, sessionId="s" * 250), a_run()
    others = [leave(folder / "5.jsonl", [a_run()], age=-3600), leave(folder / "6.pb", [])]
    others.append(leave(folder / "0.jsonl", [], report={"instance": 7}))
    for _ in range(2):  # As if the first sweeper had died before it could delete them.
        stale = leave_all()
        host = start_node(f"const plugin = createPlugin(); {ending}", sidecar.url)
        until(lambda: not any(file.exists() for file in stale))  # noqa: B023
        host.tell() if ending else None
        assert host.end() == ""
    metrics = sidecar.metrics()
    assert metrics("requests_refused_total", reason="too_large") >= 1
    assert (metrics("runs_total", service="left"), metrics("plugin_instances")) == (301, 0)
    assert metrics.losses() == {
        ("dropped", "spool", "cut_short"): 1,
        ("dropped", "spool", "expired"): 1,
        ("dropped", "plugin", "queue_full"): 2,
        ("failed", "sidecar", "invalid"): 1,
    }
    assert all(file.exists() for file in others)


@pytest.mark.parametrize(("flags", "lingers"), [((), True), (("--spool-dir", "false"), False)])
def test_a_run_lingers_only_if_the_sidecar_would_sweep_it_up(
    flags, lingers, root, start_node, new_sidecar
):
    source = """
        const plugin = createPlugin();
        plugin.export(aRun());
        await plugin.flush();
        const delays = [], { setTimeout } = globalThis;
        globalThis.setTimeout = (action, ms) => (delays.push(ms), setTimeout(action, ms));
        plugin.export(aRun());
        const [delay] = delays;
        await until(() => plugin.stats().exported === 2);
        say(delay);
        die();
    """
    delay = start_node(source, new_sidecar(*flags).url).hear()
    assert 1000 < delay <= 2000 if lingers else delay <= 100
    assert not list(root.glob("*/*.jsonl"))

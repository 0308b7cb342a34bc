"""The Python plugin's spool: its files, its bounds, its faults, and sweeping without a sidecar."""

import os
import stat
from types import SimpleNamespace

import pytest

from runtrace.contract import spool
from runtrace.export import exporter
from tests.support.hosts import PRELUDE, age_files, spool_files, spool_folder, spooled_runs
from tests.support.runs import a_run, some_runs
from tests.support.waiting import until

QUEUE_FULL = ("dropped", "plugin", "queue_full")
NOBODY = 65534


@pytest.fixture
def apart(new_sidecar, tmp_path):
    """A sidecar that has not started, and a spool that it cannot see."""
    sidecar, root = new_sidecar(start=False), tmp_path / "spool"
    env = {"RUNTRACE_ENDPOINT": sidecar.grpc, "RUNTRACE_SPOOL_DIR": str(root)}
    folder = spool_folder(sidecar.grpc, root)
    return SimpleNamespace(sidecar=sidecar, root=root, env=env, folder=folder)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o700, 0o600), (0o2770, 0o660)])
def test_a_run_is_on_disk_from_its_end_until_it_is_acknowledged(
    folder_mode, file_mode, apart, new_plugin
):
    apart.root.mkdir()
    apart.root.chmod(folder_mode)
    plugin = new_plugin(apart.sidecar.grpc, spool_dir=apart.root)
    for count, name in enumerate("ab", 1):
        plugin.run(name).end()
        assert [run.name for run in spooled_runs(apart.folder)] == ["a", "b"][:count]
    assert [mode(file) for file in spool_files(apart.folder)] == [file_mode]
    apart.sidecar.start()
    assert plugin.flush(20)
    until(lambda: not spool_files(apart.folder))


def test_false_turns_it_off(apart, run_script, tmp_path):
    env = apart.env | {"RUNTRACE_SPOOL_DIR": "False", "TMPDIR": str(tmp_path)}
    run_script(f"{PRELUDE}\nwork('a')\nos._exit(0)", env, cwd=tmp_path)
    assert not list(tmp_path.rglob("*.pb"))


@pytest.mark.parametrize("is_swept", [True, False])
def test_a_run_lingers_only_if_the_sidecar_would_sweep_it_up(
    is_swept, apart, new_plugin, monkeypatch
):
    monkeypatch.setattr(exporter, "LINGER_SECONDS", 3600)
    sidecar = apart.sidecar.start()
    plugin = new_plugin(sidecar.grpc, spool_dir=None if is_swept else apart.root)
    plugin.run("first").end()
    assert plugin.flush()
    plugin.run("second").end()
    if is_swept:
        # By now a plugin that does not linger has been heard twice.
        other = new_plugin(sidecar.grpc, spool_dir=False)
        for count in (1, 2):
            other.run("other").end()
            until(lambda: other.stats().exported == count)  # noqa: B023
        assert plugin.stats().queued == 1
        assert plugin.flush()
    until(lambda: plugin.stats().exported == 2, timeout=5)


def test_what_is_spooled_at_shutdown_is_queued_and_a_later_script_sends_it(
    apart, new_plugin, run_script, caplog
):
    plugin = new_plugin(apart.sidecar.grpc, "earlier", spool_dir=apart.root)
    plugin.run("a").end()
    assert not plugin.shutdown(0)
    plugin.run("b").end()
    assert (plugin.stats().queued, plugin.stats().dropped) == (2, 0)
    assert "1 run(s) wait in the spool" in caplog.text
    apart.sidecar.start()
    assert run_script(PRELUDE, apart.env).stderr == ""
    assert apart.sidecar.metrics()("runs_total", service="earlier") == 2
    assert not spool_files(apart.folder)


def test_a_sweep_counts_what_is_cut_short_or_expired_and_spares_what_is_in_use(
    apart, run_script, new_plugin
):
    def leave_file(name, age):
        run_script(f"{PRELUDE}\nfor _ in range(3):\n    work('{name}')\nos._exit(0)", apart.env)
        file = spool_files(apart.folder)[-1]
        if name == "cut":
            file.write_bytes(file.read_bytes()[:-5])
        os.utime(file, (then := file.stat().st_mtime - age, then))

    leave_file("expired", spool.MAX_AGE_SECONDS + 1)
    leave_file("cut", 10)
    leave_file("in use", -3600)
    assert new_plugin(apart.sidecar.start().grpc, spool_dir=apart.root).flush(20)
    lost = {("dropped", "spool", "expired"): 3, ("dropped", "spool", "cut_short"): 1}
    until(lambda: apart.sidecar.metrics().losses() == lost)
    metrics = apart.sidecar.metrics()
    assert metrics("spans_dropped_total", reason="expired") == 6
    assert metrics("runs_total", name="cut") == metrics("runs_total") == 2
    assert {run.name for run in spooled_runs(apart.folder)} == {"in use"}


def test_a_writer_whose_lease_has_lapsed_starts_a_new_file(apart, new_plugin, monkeypatch):
    plugin = new_plugin(apart.sidecar.grpc, spool_dir=apart.root)
    plugin.run("swept").end()
    monkeypatch.setattr(spool, "LEASE_SECONDS", 0)
    spool_files(apart.folder)[0].unlink()
    plugin.run("later").end()
    assert [run.name for run in spooled_runs(apart.folder)] == ["later"]


@pytest.mark.parametrize("sweeper", ["sidecar", "plugin"])
def test_the_folder_is_bounded_over_all_processes_and_their_drops_survive_them(
    sweeper, apart, run_script
):
    source = f"""{PRELUDE}
plugin = runtrace.Plugin(max_queued_bytes=20_000)
work("first")
plugin.flush(0.1)
for _ in range(69):
    work("a")
print(plugin.stats().dropped, flush=True)
os._exit(0)
"""
    dropped = sum(int(run_script(source, apart.env).stdout) for _ in range(3))
    kept = len(spooled_runs(apart.folder))
    assert 19_000 < sum(file.stat().st_size for file in spool_files(apart.folder)) < 20_300
    assert 209 <= kept + dropped <= 210  # Before its first call, a plugin works from memory.
    age_files(apart.folder)
    apart.sidecar.flags = ["--spool-dir", apart.root] if sweeper == "sidecar" else []
    apart.sidecar.start()
    if sweeper == "plugin":
        run_script(PRELUDE, apart.env)
    until(lambda: not spool_files(apart.folder))
    metrics = apart.sidecar.metrics()
    assert (metrics("runs_total"), metrics.losses()) == (kept, {QUEUE_FULL: dropped})


def test_with_a_full_folder_and_the_sidecar_up_it_works_from_memory(apart, new_plugin, caplog):
    apart.folder.mkdir(parents=True)
    (apart.folder / "of-a-node-host.jsonl").write_bytes(b"\n" * 50_000)
    plugin = new_plugin(apart.sidecar.start().grpc, spool_dir=apart.root, max_queued_bytes=50_000)
    for run in some_runs(20):
        plugin.export(run)
    assert plugin.flush(20)
    metrics = apart.sidecar.metrics()
    assert (metrics("runs_total"), metrics("plugin_spool_failing")) == (20, 1)
    assert caplog.text.count("is full") == 1


def test_a_short_write_leaves_no_half_record(apart, run_script):
    source = f"""{PRELUDE}
import resource
for _ in range(5):
    work("before")
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, most))
work("n" * 2000)
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
plugin.flush(0.3)
work("after")
print(plugin.stats().dropped, flush=True)
os._exit(0)
"""
    assert run_script(source, apart.env).stdout == "0\n"
    assert [run.name for run in spooled_runs(apart.folder)] == ["before"] * 5 + ["after"]


@pytest.mark.parametrize("state", ["read-only", "a file", "a link", "open", "another's"])
def test_a_folder_that_cannot_be_used_or_trusted_is_left_alone(
    state, sidecar, run_script, tmp_path
):
    root, env = tmp_path / f"runtrace-spool-{os.getuid()}", {"RUNTRACE_SPOOL_DIR": ""}
    become_nobody = ""
    if state == "a file":
        root.touch()
    elif state == "a link":
        (tmp_path / "elsewhere").mkdir(0o700)
        root.symlink_to(tmp_path / "elsewhere")
    elif state == "open":
        root.mkdir()
        root.chmod(0o777)
    elif state == "read-only":
        spool_folder(sidecar.grpc, root).mkdir(0o500, parents=True)
        env["RUNTRACE_SPOOL_DIR"] = str(root)
        become_nobody = f"os.getuid() or os.setuid({NOBODY})"  # Root may write anywhere.
    else:
        if os.getuid():
            pytest.skip("only root can give a folder away")
        root.mkdir(0o700)
        os.chown(root, NOBODY, NOBODY)
    source = f"""{PRELUDE}
{become_nobody}
for _ in range(3):
    work("a")
    assert plugin.flush()
print([name for *_, names in os.walk({str(tmp_path)!r}) for name in names if ".pb" in name])
sys.stdout.flush()
os._exit(0)
"""
    result = run_script(source, env | {"RUNTRACE_ENDPOINT": sidecar.grpc, "TMPDIR": str(tmp_path)})
    [line] = result.stderr.splitlines()
    assert ("cannot wait in the spool" in line, result.stdout) == (True, "[]\n")
    assert [sidecar.metrics()(name) for name in ("runs_total", "plugin_spool_failing")] == [3, 1]


def test_a_folder_that_is_cleaned_away_is_made_again(apart, new_plugin):
    plugin = new_plugin(apart.sidecar.grpc, spool_dir=apart.root)
    apart.folder.rmdir()
    apart.root.rmdir()
    plugin.export(a_run())
    assert len(spooled_runs(apart.folder)) == 1

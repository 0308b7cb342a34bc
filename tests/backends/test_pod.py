"""What deploy/kubernetes.yml asks for, acted out with local processes and a real Prometheus."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.environments import Environment
from tests.support.programs import Prometheus, javascript, program, write_json
from tests.support.runs import ROOT, a_run, a_span
from tests.support.sidecar import SPOOL_DIR, clean_env, run
from tests.support.waiting import free_port, until, web

POD = yaml.safe_load((ROOT / "deploy/kubernetes.yml").read_text())["spec"]["template"]
[SIDECAR], [AGENT] = POD["spec"]["initContainers"], POD["spec"]["containers"]
VOLUMES = {volume["name"]: volume for volume in POD["spec"]["volumes"]}

# The job that Prometheus' Helm chart has for annotated pods, less its rules for other annotations.
META = "__meta_kubernetes"
RELABELLING = [
    {
        "source_labels": [f"{META}_pod_annotation_prometheus_io_scrape"],
        "action": "keep",
        "regex": "true",
    },
    {
        "source_labels": [f"{META}_pod_ip", f"{META}_pod_annotation_prometheus_io_port"],
        "separator": ":",
        "target_label": "__address__",
    },
    {"action": "labelmap", "regex": f"{META}_pod_label_(.+)"},
    {"source_labels": [f"{META}_namespace"], "target_label": "namespace"},
    {"source_labels": [f"{META}_pod_name"], "target_label": "pod"},
]


def mounts(container):
    return {mount["mountPath"]: VOLUMES.get(mount["name"]) for mount in container["volumeMounts"]}


def test_no_probe_ties_the_agent_to_the_sidecar():
    assert [key for key in SIDECAR if key.endswith("Probe")] == []


def test_the_annotation_names_the_metrics_port():
    port = POD["metadata"]["annotations"]["prometheus.io/port"]
    assert f"--metrics=0.0.0.0:{port}" in SIDECAR["args"]


def test_both_containers_have_one_spool():
    spools = []
    for container in (SIDECAR, AGENT):
        [folder] = [each["value"] for each in container["env"] if each["name"] == SPOOL_DIR]
        spools.append(mounts(container)[folder])
    assert spools == [{"name": "runtrace-spool", "emptyDir": {}}] * 2


def discovered(name, sidecar, revision):
    """A pod as Prometheus' discovery gives it. Its port stands for its address."""
    port = sidecar.metrics_url.split("/")[2].split(":")[1]
    annotations = POD["metadata"]["annotations"] | {"prometheus.io/port": port}
    labels = POD["metadata"]["labels"] | {"controller_revision_hash": revision}
    meta = {"namespace": "shop", "pod_name": name, "pod_ip": "127.0.0.1"}
    meta |= {f"pod_label_{key}": value for key, value in labels.items()}
    for key, value in annotations.items():
        meta["pod_annotation_" + key.replace(".", "_").replace("/", "_")] = value
    return {"targets": ["127.0.0.1"], "labels": {f"{META}_{k}": v for k, v in meta.items()}}


@pytest.mark.backends
def test_the_rules_see_annotated_pods_and_follow_one_to_a_new_address(new_sidecar, tmp_path):
    pods = {"agent-0": new_sidecar(), "agent-1": new_sidecar(), "agent-2": new_sidecar(start=False)}
    file = tmp_path / "pods.json"
    job = {
        "job_name": "kubernetes-pods",
        "honor_labels": True,
        "file_sd_configs": [{"files": [str(file)], "refresh_interval": "1s"}],
        "relabel_configs": RELABELLING,
    }

    def announce(revision):
        write_json(file, [discovered(name, each, revision) for name, each in pods.items()])
        wanted = f'up{{controller_revision_hash="{revision}"}}'
        running = sorted(bool(each.process) for each in pods.values())
        until(lambda: sorted(prometheus.values(wanted)) == running)
        until(lambda: len(prometheus.values("up")) == len(pods))
        prometheus.wait_for_evaluations()

    def spend(sidecar, tokens):
        sidecar.send([a_run(spans=[a_span(kind="model", usage={"inputTokens": tokens})])])

    def alerts():
        return {(each["alertname"], each.get("pod")) for each in prometheus.alerts()}

    tokens = 'sum(sum_over_time(runtrace:counter:gain{metric="tokens_total"}[1h]))'
    spend(pods["agent-0"], 5000)
    spend(pods["agent-1"], 300)
    pods["agent-1"].post([a_run(status="nonsense")])
    with Prometheus(tmp_path / "prometheus", other_jobs=[job]) as prometheus:
        announce("first")
        refused = ("RunTraceExportsFailed", "agent-1")
        assert alerts() == {refused, ("RunTraceSidecarDown", "agent-2")}
        assert prometheus.values(tokens) == [5300]

        pods["agent-2"].start()
        moved = pods["agent-0"]
        moved.kill()
        moved.metrics_url = f"http://127.0.0.1:{free_port()}/metrics"
        spend(moved.start(), 21)
        announce("second")
        assert alerts() == {refused}
        assert prometheus.values(tokens) == [5321]


@pytest.fixture
def start_container(tmp_path):
    """Runs the manifest's command, with a sidecar's local addresses and folders after its own."""
    started = []
    [secret] = [path for path, volume in mounts(SIDECAR).items() if "secret" in (volume or ())]

    def start(sidecar):
        command = [word.replace(secret, str(tmp_path)) for word in SIDECAR["command"]]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = clean_env(PATH=path, **sidecar.env)
        started.append(psutil.Popen([*command, *SIDECAR["args"], *sidecar.arguments()], env=env))
        return started[-1]

    yield start
    for container in started:
        with suppress(psutil.NoSuchProcess):
            container.terminate()
        container.wait(20)


def is_up(sidecar):
    return web.get(sidecar.metrics_url).is_success


@pytest.mark.backends
def test_the_container_outlives_a_sidecar_that_cannot_start_or_is_killed(
    start_container, new_sidecar, backend, capfd
):
    sidecar = new_sidecar(backend=backend, start=False)
    sidecar.data.write_text("not a folder")
    container = start_container(sidecar)
    until(lambda: "starts again" in capfd.readouterr().err)
    sidecar.data.unlink()
    until(lambda: is_up(sidecar))

    [first] = container.children()
    first.kill()
    until(lambda: not first.is_running() and is_up(sidecar))
    sidecar.send([a_run()])
    container.terminate()
    container.wait(20)
    assert "stopped; 0 pending" in capfd.readouterr().err
    assert len(backend.spans()) == 1


@pytest.mark.backends
def test_the_secrets_headers_reach_the_backend_and_rotate(
    start_container, new_sidecar, backend, tmp_path
):
    def mount(token):
        """As the kubelet does it: a new folder, and then one link swapped."""
        (tmp_path / token).mkdir()
        (tmp_path / token / "headers").write_text(f"Authorization: Bearer {token}")
        (tmp_path / "..next").symlink_to(token)
        (tmp_path / "..next").replace(tmp_path / "..data")

    def assert_sends(token):
        sidecar.send([a_run()])
        sidecar.drained()
        assert backend.headers[-1]["authorization"] == f"Bearer {token}"

    sidecar = new_sidecar(backend=backend, start=False)
    mount("old")
    (tmp_path / "headers").symlink_to("..data/headers")
    start_container(sidecar)
    until(lambda: is_up(sidecar))
    assert_sends("old")
    mount("new")
    assert_sends("new")


@pytest.fixture(scope="module")
def image():
    """Both plugins and the sidecar, where any user can run them."""
    if os.geteuid():
        pytest.skip("only root can act as other users")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        # The system's Python, since the one that runs the tests may lie in a private home.
        Environment(folder / "env", program("/usr/bin/python3")).install(ROOT)
        shutil.copytree(ROOT / "js/dist", folder / "js")
        write_json(folder / "js/package.json", {"type": "module"})
        shutil.copy(javascript(), folder / "node")
        yield folder


HOSTS = {
    "python": """
import os, runtrace
plugin = runtrace.Plugin()
for _ in range(20):
    with plugin.run("agent"):
        pass
os.kill(os.getpid(), 9)
""",
    "node": """
import { createSidecarExporter } from './js/fevex.js';
const exporter = createSidecarExporter(), at = new Date().toISOString();
const run = { agentName: 'agent', status: 'completed', startedAt: at, endedAt: at, spans: [] };
for (let n = 0; n < 20; n++) exporter.export({ ...run, runId: crypto.randomUUID() });
process.kill(process.pid, 'SIGKILL');
""",
}


@pytest.mark.backends
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("mode", [0o2777, 0o2770], ids=["emptyDir", "compose"])
def test_a_killed_hosts_runs_reach_a_sidecar_of_another_user_in_its_group(
    host, mode, image, new_sidecar, backend
):
    group = POD["spec"]["securityContext"]["fsGroup"]
    spool, data = (Path(tempfile.mkdtemp(dir=image)) for _ in range(2))
    os.chown(spool, 0, group)
    spool.chmod(mode)
    os.chown(data, 65532, group)

    def as_user(uid):
        ids = [f"--reuid={uid}", f"--regid={uid}", f"--groups={group}"]
        return [program("setpriv"), *ids, "sh", "-c", 'umask 077; exec "$@"', "sh"]

    sidecar = new_sidecar(backend=backend, env={SPOOL_DIR: str(spool)}, start=False)
    sidecar.command, sidecar.data = [*as_user(65532), image / "env/bin/runtrace"], data
    command = [image / "env/bin/python", "-c"]
    if host == "node":
        command = [image / "node", "--input-type=module", "-e"]
    env = {SPOOL_DIR: str(spool), "RUNTRACE_ENDPOINT": sidecar.grpc, "RUNTRACE_URL": sidecar.url}

    def live_and_die(uid):
        result = run([*as_user(uid), *command, HOSTS[host]], env, cwd=image)
        assert (result.returncode, result.stderr) == (-9, "")

    def files():
        return [file for file in spool.glob("*/*") if file.suffix]

    live_and_die(1000)
    assert {(file.stat().st_uid, file.stat().st_mode & 0o777) for file in files()} == {
        (1000, 0o660)
    }
    sidecar.start()
    live_and_die(1001)
    until(lambda: len(backend.run_ids()) >= 40 and not files())
    assert len(backend.run_ids()) == len(set(backend.run_ids())) == 40
    assert sidecar.drained().losses() == {}
    assert "spool" not in sidecar.log

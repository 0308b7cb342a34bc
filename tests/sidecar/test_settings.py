import socket
import stat

import pytest

from runtrace_sidecar.errors import UserError
from runtrace_sidecar.exporter.backend import read_backend
from runtrace_sidecar.settings import parse_size
from tests.support.relay import Relay
from tests.support.runs import a_run
from tests.support.sidecar import runtrace


def read(**variables):
    return read_backend({f"OTEL_EXPORTER_OTLP_{k}": v for k, v in variables.items()})


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ENDPOINT": ""}, "None"),
        ({"ENDPOINT": "http://a:4318"}, "http://a:4318/v1/traces (http/protobuf)"),
        ({"ENDPOINT": "https://u:pw@a/otlp/?key=k"}, "https://a/otlp/v1/traces (http/protobuf)"),
        ({"ENDPOINT": "http://a", "TRACES_ENDPOINT": "http://b/x"}, "http://b/x (http/protobuf)"),
        ({"ENDPOINT": "http://a", "TRACES_ENDPOINT": ""}, "http://a/v1/traces (http/protobuf)"),
        ({"ENDPOINT": "a:4317", "PROTOCOL": "grpc"}, "https://a:4317 (grpc)"),
        (
            {"ENDPOINT": "a:4317", "TRACES_PROTOCOL": "grpc", "INSECURE": "TRUE"},
            "http://a:4317 (grpc)",
        ),
        ({"ENDPOINT": "https://a", "PROTOCOL": "grpc", "INSECURE": "true"}, "https://a (grpc)"),
    ],
)
def test_the_endpoint_is_read_as_specified(variables, expected):
    assert str(read(**variables)) == expected


@pytest.mark.parametrize(("text", "seconds"), [("2500", 2.5), ("0", None), ("-1", 10), ("5s", 10)])
def test_the_timeout_is_in_milliseconds(text, seconds, caplog):
    assert read(ENDPOINT="http://a", TIMEOUT=text).timeout == seconds
    assert ("OTEL_EXPORTER_OTLP_TIMEOUT" in caplog.text) == (seconds == 10)


def test_headers_are_decoded_and_a_bad_one_is_not_repeated():
    backend = read(ENDPOINT="http://a", HEADERS="x=1", TRACES_HEADERS=" A = Basic b== , c=%2Cd,")
    assert backend.headers == {"a": "Basic b==", "c": ",d"}
    with pytest.raises(UserError, match="entry 2") as error:
        read(ENDPOINT="http://a", HEADERS="a=1,Bearer s3cret")
    assert "s3cret" not in str(error.value)


def test_sizes():
    assert [parse_size(text) for text in ("1GiB", "1.5 mb", "42")] == [2**30, 1_500_000, 42]


def test_headers_gzip_and_the_resource_reach_the_backend(new_sidecar, either_backend):
    env = {
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=s3cret%21",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=loses,deployment.environment.name=staging",
        "OTEL_SERVICE_NAME": "wins",
    }
    sidecar = new_sidecar(backend=either_backend, env=env)
    sidecar.send(a_run())
    sidecar.send(a_run(), service="own")
    assert [span.service for span in either_backend.spans(2)] == ["wins", "own"]
    assert b"staging" in either_backend.accepted[0]
    headers = either_backend.headers[0]
    assert headers["x-key"] == "s3cret!"
    assert headers["user-agent"].startswith("runtrace-sidecar/")
    assert either_backend.protocol == "grpc" or headers["content-encoding"] == "gzip"
    assert f"go to {either_backend.url}" in sidecar.log
    assert b"s3cret" not in sidecar.everything_written()
    assert stat.S_IMODE(sidecar.data.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--max-disk", "lots"], {}, "--max-disk must be a size"),
        ([], {"RUNTRACE_MAX_DISK": "1KiB"}, "at least 8MiB"),
        (["--http", "4328"], {}, "--http must be HOST:PORT"),
        (["--http", "0.0.0.0:0"], {}, "needs --token"),
        (["--grpc", "[::]:0", "--admin-token", "a"], {}, "needs --token"),
        (["--content", "prompts"], {}, "choose from all, run.input"),
        (["--allow-origin", "*"], {}, "--allow-origin must be like"),
        (["--tls-cert", __file__, "--tls-key", __file__], {}, "PEM"),
        (["--data-dir", __file__], {}, "cannot write to the data folder"),
        (["--require-backend"], {}, "OTEL_EXPORTER_OTLP_ENDPOINT is not"),
        ([], {"OTEL_EXPORTER_OTLP_ENDPOINT": "localhost:4318"}, "must be a URL"),
        ([], {"RUNTRACE_REQUIRE_BACKEND": "maybe"}, "--require-backend"),
        (
            [],
            {
                "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",
                "ALL_PROXY": "socks5://127.0.0.1:1",
            },
            "NO_PROXY",
        ),
        (["--gprc", "x"], {}, "--grpc"),
    ],
)
def test_a_bad_setting_is_one_line(flags, env, words, new_sidecar):
    result = runtrace("serve", *new_sidecar(start=False).arguments(), *flags, env=env)
    assert result.returncode != 0
    [line] = (result.stdout + result.stderr).splitlines()
    assert words in line


@pytest.mark.parametrize("flag", ["--grpc", "--http", "--metrics"])
def test_a_port_in_use_is_one_line(flag, new_sidecar):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = runtrace("serve", *new_sidecar(start=False).arguments(), flag, address)
    assert result.returncode == 1
    expected = f"runtrace: cannot listen on {address}: Address already in use; change {flag}\n"
    assert result.stderr == expected


@pytest.mark.parametrize(
    ("endpoint", "no_proxy", "is_direct"),
    [
        ("http://10.1.2.3:4318", "localhost, 10.0.0.0/8", True),
        ("http://11.1.2.3:4318", "10.0.0.0/8", False),
        ("http://[::1]:4318", "::1", True),
        ("http://[fd00::5]:4318", "fd00::/8", True),
        ("http://otel.corp:4318", "10.0.0.0/8,.corp", True),
        ("http://otel.example:4318", "10.0.0.0/8,.corp", False),
    ],
)
def test_no_proxy_takes_names_addresses_and_ranges(endpoint, no_proxy, is_direct, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (read(ENDPOINT=endpoint).proxy() is None) == is_direct


def test_a_dns_name_and_a_binary_header_over_grpc(new_sidecar, new_backend):
    backend = new_backend("grpc")
    variables = {
        "ENDPOINT": f"dns:///127.0.0.1:{backend.port}",
        "INSECURE": "true",
        "HEADERS": "key-bin=%00%FFa",
    }
    env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    new_sidecar(backend=backend, env=env).send(a_run())
    backend.spans(1)
    assert backend.headers[0]["key-bin"] == b"\x00\xffa"


def test_a_backend_on_a_unix_socket(new_sidecar, either_backend, tmp_path_factory):
    with Relay(either_backend.url, tmp_path_factory.mktemp("s") / "s") as relay:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": relay.address, "ALL_PROXY": "http://127.0.0.1:1"}
        new_sidecar(backend=either_backend, env=env).send(a_run())
        assert len(either_backend.spans(1)) == 1

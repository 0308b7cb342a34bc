import io
import json
import os
import pty
import subprocess

import pytest

from runtrace_sidecar.cli import records
from tests.support.runs import CANARY, a_run, a_span, some_runs
from tests.support.sidecar import runtrace
from tests.support.waiting import free_port

RUNS = [a_run(agentName="línea\u2028dos\x85", spans=[a_span(name='a "}\n{" b')]), a_run(), a_run()]


def lines(runs, joiner="\n"):
    return joiner.join(json.dumps(run, ensure_ascii=False) for run in runs) + joiner


def pretty(value):
    return json.dumps(value, indent=2, ensure_ascii=False)


def reworded(run):
    times = {"startedAt": "2027-01-02T10:00:00+01:00", "endedAt": "2027-01-02T03:30:01.5-05:30"}
    absent = ("kind", "spans", "usage", "model", "parentRunId", "attributes", "annotations", "tags")
    return dict.fromkeys(absent) | run | times


FORMS = {
    "bom and crlf": "\ufeff" + lines(RUNS, "\r\n"),
    "blank lines and no last newline": "\n\n" + lines(RUNS, "\n \n\n").rstrip(),
    "joined files with a bom each": "".join("\ufeff" + lines([run]) for run in RUNS),
    "array": json.dumps(RUNS),
    "pretty array": pretty(RUNS).replace("\n", "\r\n"),
    "pretty objects": "\n".join(map(pretty, RUNS)),
    "nulls and offsets": lines(map(reworded, RUNS)),
}


def test_files_as_people_save_them_give_the_same_runs(stack, tmp_path):
    to = ("--to", stack.sidecar.url)
    clean = runtrace("send", "-", *to, input=lines(RUNS), env=stack.env)
    assert (clean.returncode, clean.stdout) == (0, "3 accepted, 0 duplicates, 0 refused\n")
    assert stack.spans()[0].name == "invoke_agent línea\u2028dos\x85"
    for name, text in FORMS.items():
        (tmp_path / name).write_bytes(text.encode())
    again = runtrace("send", *(tmp_path / name for name in FORMS), *to)
    assert (again.stdout, again.stderr) == (
        f"0 accepted, {3 * len(FORMS)} duplicates, 0 refused\n",
        "",
    )


@pytest.mark.parametrize("chunk", [1, 7, 100_000])
@pytest.mark.parametrize("form", list(FORMS)[:-1])
def test_records_are_the_same_wherever_a_read_ends(form, chunk, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    found = records.read_records(io.StringIO(FORMS[form], newline=None))
    assert [json.loads(record.text) for record in found] == RUNS


@pytest.mark.parametrize("chunk", [5, 100_000])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{"a": 1}\n{"a": "cut',
            [1, "2: cut short: the file ends inside this record; skipped to the end"],
        ),
        (
            '{"a": [\n{"a": 1}\n{"a": 2}\n',
            [
                "1: not valid JSON at line 3, column 1: the record is cut short; skipped to line 2",
                2,
                3,
            ],
        ),
        (
            '{"a": "cut\n{"a": 1}\n',
            [
                "1: not valid JSON at line 1, column 11: the record is cut short; "
                "skipped to line 2",
                2,
            ],
        ),
        ('[\n {"a": 1},\n {"a": 2}', [2, 3, "3: cut short: the array from line 1 is not closed"]),
        (
            '[\n {\n  "a": x\n },\n {\n  "a": 1\n }\n]',
            ["2: not valid JSON at line 3, column 8: expecting value; skipped to line 5", 5],
        ),
        ('INFO one\nINFO two\n{"a": 1}\n', ["1: not a JSON object in UTF-8; skipped to line 3", 3]),
        ('[{"a": 1}, 7, {"a": 2}]', [1, "1: not a JSON object in UTF-8; skipped to the end"]),
        (
            '[{"a": x}, {"a": 2}]',
            ["1: not valid JSON at line 1, column 8: expecting value; skipped to the end"],
        ),
        ('{"a": ' + "[" * 50_000 + '\n{"a": 1}', ["1: nested too deeply; skipped to line 2", 2]),
        ('// note\n[\n {"a": 1}\n]', ["1: not a JSON object in UTF-8; skipped to line 2", 3]),
        ('{"a": NaN}', ["1: NaN and Infinity are not JSON; write null; skipped to the end"]),
    ],
    ids=range(11),
)
def test_a_broken_record_is_placed_and_the_next_one_found(text, expected, chunk, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    found = records.read_records(io.StringIO(text))
    assert [f"{r.line}: {r.problem}" if r.problem else r.line for r in found] == expected


def test_refusals_name_file_line_and_field_and_the_rest_goes_through(stack, tmp_path):
    bad_time = a_run(spans=[a_span(), a_span(endedAt=CANARY)])
    text = lines([a_run(), bad_time, a_run(agentName="é"), a_run()])
    (tmp_path / "runs.jsonl").write_bytes(text.encode("latin-1"))
    result = runtrace("send", "runs.jsonl", "absent\x1b[2J", cwd=tmp_path, env=stack.env)
    assert (result.returncode, result.stdout) == (1, "2 accepted, 0 duplicates, 3 refused\n")
    assert sorted(result.stderr.splitlines()) == [
        "absent\\x1b[2J: cannot be read: No such file or directory",
        "runs.jsonl:2: spans[1].endedAt: must be an ISO 8601 time with a zone, such as "
        "2027-01-02T09:30:00Z",
        "runs.jsonl:3: Invalid UTF-8 encoded string",
    ]


def test_a_large_file_is_sent_in_parts_with_progress_on_a_terminal(new_sidecar, tmp_path):
    sidecar = new_sidecar("--max-disk", "8MiB")
    (tmp_path / "big[red].json").write_text(
        json.dumps(some_runs(2500, spans=3, sessionId="s" * 250))
    )
    ours, theirs = pty.openpty()
    result = runtrace(
        *("send", "big[red].json", "--to", sidecar.url),
        capture_output=False,
        stdout=subprocess.PIPE,
        stderr=theirs,
        cwd=tmp_path,
        env={"TERM": "xterm"},
    )
    assert result.stdout == "2500 accepted, 0 duplicates, 0 refused\n"
    shown = os.read(ours, 100_000)
    os.close(ours), os.close(theirs)
    assert b"big[red].json" in shown
    assert b"100%" in shown


def test_an_absent_sidecar_or_the_wrong_port_is_one_line(stack):
    for url, words in (
        (f"http://127.0.0.1:{free_port()}", "start `runtrace serve`"),
        (stack.sidecar.grpc, "--http address"),
        (stack.sidecar.metrics_url.removesuffix("/metrics"), "is not a sidecar's --http address"),
    ):
        result = runtrace("send", "-", "--to", url, input=lines(RUNS))
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert words in result.stderr

"""Draws the read API's answers in a terminal. All text goes in as `Text`, never as markup."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.text import Text

from runtrace_sidecar.cli.terminal import plain

Json = dict[str, Any]

_STYLES = {"failed": "red", "cancelled": "yellow", "paused": "cyan", "pending": "yellow"}
_MAX_INDENT = 30


def show(lines: Iterator[Text]) -> None:
    console = Console(soft_wrap=True, highlight=False)
    text = Text("\n").join(lines)
    if console.is_terminal:
        console.print(text)
    else:
        print(text.plain)


def duration(ms: float) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if ms >= size:
            return f"{ms / size:.1f} {unit}"
    return f"{ms:.0f} ms"


def _delivery(run: Json) -> tuple[str, str]:
    reason = f" ({run['deliveryReason']})" if run["deliveryReason"] else ""
    return run["delivery"] + reason, _STYLES.get(run["delivery"], "green")


def _outcome(status: str, code: str | None) -> tuple[str, str]:
    return plain(status + (f" ({code})" if code else "")), _STYLES.get(status, "")


def tree_lines(tree: Json) -> Iterator[Text]:
    run, rows = tree["run"], tree["spans"]
    runs = {each["runId"]: each for each in tree["runs"]}
    yield Text(f"trace {run['traceId']}  service {plain(run['service'])}", "dim")
    for row, branch in zip(rows, _branches(rows), strict=True):
        line = Text.assemble((branch, "dim"))
        if row.get("missing"):
            yield line.append(plain(f"{row['name']}: {row['runId']}"), "yellow")
            continue
        line.append(plain(row["name"]), "bold" if row.get("isRun") else "")
        for fact in _facts(row):
            line.append("  ").append(*fact)
        if row.get("isRun"):
            word, style = _delivery(runs[row["runId"]])
            line.append(f"  [{word}]", style)
        yield line
    if tree["truncated"]:
        yield Text("The trace is too large to show whole.", "yellow")
    if tree["traceUrl"]:
        yield Text(plain(tree["traceUrl"]), "dim")


def _branches(rows: list[Json]) -> list[str]:
    """Worked out from the last row up, since a branch depends on whether siblings follow."""
    branches: list[str] = []
    continues: list[bool] = []
    for row in reversed(rows):
        depth = min(row["depth"], _MAX_INDENT)
        continues = (continues + [False] * (depth + 1))[: depth + 1]
        stem = "".join("│  " if more else "   " for more in continues[1:depth])
        branches.append(stem + ("├─ " if continues[depth] else "└─ ") if depth else "")
        continues[depth] = True
    return branches[::-1]


def _facts(row: Json) -> Iterator[tuple[str, str]]:
    value = row["attributes"].get
    yield duration(row["endedAt"] - row["startedAt"]), "dim"
    if value("runtrace.status") != "completed" or value("runtrace.code"):
        yield _outcome(value("runtrace.status"), value("runtrace.code"))
    if value("runtrace.tool.attempt", 1) > 1:
        yield f"attempt {value('runtrace.tool.attempt')}", "yellow"
    counts = {"in": value("gen_ai.usage.input_tokens"), "out": value("gen_ai.usage.output_tokens")}
    if tokens := [f"{count:,} {way}" for way, count in counts.items() if count is not None]:
        yield ", ".join(tokens), "dim"
    if (amount := value("runtrace.cost.amount")) is not None:
        yield plain(f"{amount:.4g} {value('runtrace.cost.currency', '')}".strip()), "dim"
    for event in row.get("events", ()):
        detail = event["attributes"].get
        if event["name"] == "context.compacted":
            sizes = [detail(f"runtrace.compaction.tokens_{when}") for when in ("before", "after")]
            change = "" if None in sizes else f" {sizes[0]:,} → {sizes[1]:,} tokens"
            yield f"compacted{change}", "magenta"
        elif event["name"].endswith("run.paused"):
            yield plain(f"paused for {detail('runtrace.pause.reason', 'a while')}"), "cyan"


def run_lines(runs: list[Json]) -> Iterator[Text]:
    table = [[(word, "dim") for word in ("STARTED (UTC)", "RUN", "SERVICE", "KIND", "NAME")]]
    table[0] += [(word, "dim") for word in ("TOOK", "STATUS", "DELIVERY")]
    for run in runs:
        started = datetime.fromtimestamp(run["startedAt"] / 1000, UTC)
        cells = [
            f"{started:%Y-%m-%d %H:%M:%S}",
            run["runId"],
            run["service"][:40],
            run["kind"][:20],
        ]
        cells += [run["name"][:40], duration(run["endedAt"] - run["startedAt"])]
        outcome = _outcome(run["status"], run["code"])
        table.append([*((plain(cell), "") for cell in cells), outcome, _delivery(run)])
    widths = [max(Text(word).cell_len for word, _ in column) for column in zip(*table, strict=True)]
    for row in table:
        line = Text()
        for (word, style), width in zip(row, widths, strict=True):
            line.append(word, style).append(" " * (width - Text(word).cell_len + 2))
        line.rstrip()
        yield line

"""Draws the read API's answers in a terminal. All text goes in as `Text`, never as markup."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from runtrace_sidecar.cli.terminal import plain

Json = dict[str, Any]

_TONES = {"plain": "", "quiet": "dim", "info": "cyan", "warn": "yellow", "bad": "red"}
_STYLES = {
    "failed": "red",
    **dict.fromkeys(("cancelled", "pending"), "yellow"),
    **dict.fromkeys(("paused", "running", "open"), "cyan"),
}
_MAX_INDENT = 30


def show(lines: Iterator[Text]) -> None:
    console = Console(soft_wrap=True, highlight=False)
    text = Text("\n").join(lines)
    if console.is_terminal:
        console.print(text)
    else:
        print(text.plain, flush=True)


def show_live(frames: Iterator[Iterator[Text]]) -> None:
    """Draws each over the one before, as far as its end fits the screen, and the last one whole."""
    console, lines = Console(highlight=False), []
    try:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for frame in frames:
                lines = list(frame)
                newest = Text("\n", no_wrap=True, overflow="ellipsis").join(
                    lines[1 - console.height :]
                )
                live.update(newest, refresh=True)
    finally:
        if lines:
            show(iter(lines))


def duration(ms: float) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if ms >= size:
            return f"{ms / size:.1f} {unit}"
    return f"{ms:.0f} ms"


def _with_detail(text: str, detail: str | None) -> str:
    return plain(f"{text} ({detail})" if detail else text)


def _delivery(run: Json) -> tuple[str, str]:
    state = run["delivery"] or "open"
    return _with_detail(state, run["deliveryReason"]), _STYLES.get(state, "green")


def tree_lines(tree: Json) -> Iterator[Text]:
    run, rows = tree["run"], tree["spans"]
    runs = {each["runId"]: each for each in tree["runs"]}
    heading = [f"trace {run['traceId']}", f"service {run['service']}", *tree["totals"]["summary"]]
    yield Text(plain("  ".join(heading)), "dim")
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
    yield duration(row["endedAt"] - row["startedAt"]), "dim"
    for fact in row.get("facts", ()):
        yield _with_detail(fact["text"], fact.get("detail")), _TONES[fact["tone"]]


def _state(run: Json) -> tuple[str, str]:
    """Its outcome or, if it has none yet, what it is waiting for."""
    detail = run["code"]
    if span := run["currentSpan"]:
        detail = f"in {span['name']}"
    elif run["status"] == "paused" and run["ageMs"] is not None:
        detail = f"waiting for {duration(run['ageMs'])}"
    return _with_detail(run["status"], detail), _STYLES.get(run["status"], "")


def run_lines(runs: list[Json]) -> Iterator[Text]:
    table = [[(word, "dim") for word in ("STARTED (UTC)", "RUN", "SERVICE", "KIND", "NAME")]]
    table[0] += [(word, "dim") for word in ("TOOK", "STATUS", "DELIVERY")]
    for run in runs:
        started = datetime.fromtimestamp(run["startedAt"] / 1000, UTC)
        took = run["endedAt"] - run["startedAt"] if run["endedAt"] else run["ageMs"]
        cells = [
            f"{started:%Y-%m-%d %H:%M:%S}",
            run["runId"],
            run["service"][:40],
            run["kind"][:20],
        ]
        cells += [run["name"][:40], duration(took)]
        table.append([*((plain(cell), "") for cell in cells), _state(run), _delivery(run)])
    widths = [max(Text(word).cell_len for word, _ in column) for column in zip(*table, strict=True)]
    for row in table:
        line = Text()
        for (word, style), width in zip(row, widths, strict=True):
            line.append(word, style).append(" " * (width - Text(word).cell_len + 2))
        line.rstrip()
        yield line

"""The journal's format. A change to a released one needs a higher version, and a migration.

An entry is the spans of one segment: a row of `runs` if they end a run, or else of `parts`.
Entries are numbered by `seq`, across both tables, and `length` is the size of their spans.
"""

from typing import Literal

FILE_NAME = "journal.db"
FORMAT_VERSION = 2
PAGE_SIZE = 4096
APPLICATION_ID = 0x52755472

State = Literal["pending", "exported", "local", "failed"]

TABLES = """
-- History. A chunk is the spans of the entries from `id` on, end to end and compressed. It never
-- changes.
CREATE TABLE IF NOT EXISTS chunks (
    id INTEGER PRIMARY KEY, resource BLOB NOT NULL, scope BLOB NOT NULL, spans BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS runs (
    seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, started_at INTEGER, ended_at INTEGER,
    status TEXT, trace_id TEXT, kind TEXT, name TEXT, code TEXT, session_id TEXT, length INTEGER
);
CREATE TABLE IF NOT EXISTS parts (
    seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL, number INTEGER NOT NULL, trace_id TEXT NOT NULL,
    length INTEGER NOT NULL, UNIQUE (run_id, number)
);
CREATE INDEX IF NOT EXISTS parts_by_trace ON parts (trace_id);

-- Delivery state, of the entries `id` to `id + entries - 1`. They lie in one chunk, from byte
-- `start`, and take `size` bytes on disk. Confirming a thousand runs changes one row.
CREATE TABLE IF NOT EXISTS deliveries (
    id INTEGER PRIMARY KEY, entries INTEGER NOT NULL, chunk INTEGER NOT NULL,
    start INTEGER NOT NULL, length INTEGER NOT NULL, runs INTEGER NOT NULL, spans INTEGER NOT NULL,
    size INTEGER NOT NULL, service TEXT NOT NULL, received_at REAL NOT NULL, state TEXT NOT NULL,
    reason TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS deliveries_by_state ON deliveries (state, reason);
-- The deliveries that format 1 failed for what may have been the backend's state, not theirs.
CREATE TABLE IF NOT EXISTS unjudged (id INTEGER PRIMARY KEY);

-- The latest part of each open run, and the span that the run is in.
CREATE TABLE IF NOT EXISTS open_runs (
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, number INTEGER, instance TEXT,
    service TEXT, started_at INTEGER, status TEXT, trace_id TEXT, kind TEXT, name TEXT,
    session_id TEXT, parent_span_id TEXT, span_id TEXT, span_name TEXT, span_started_at INTEGER,
    segment BLOB
);
CREATE INDEX IF NOT EXISTS open_runs_by_instance ON open_runs (instance);
-- Runs that were ended because their host fell silent, after part `number`.
CREATE TABLE IF NOT EXISTS lost_runs (
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, number INTEGER NOT NULL,
    has_ended INTEGER NOT NULL, spans BLOB NOT NULL
);

-- The names by which a paused run can be resumed, and those that later runs have given.
CREATE TABLE IF NOT EXISTS pauses (
    seq INTEGER NOT NULL, name TEXT NOT NULL, PRIMARY KEY (seq, name)
);
CREATE TABLE IF NOT EXISTS resumptions (
    name TEXT PRIMARY KEY, started_at INTEGER NOT NULL, seq INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS resumptions_by_seq ON resumptions (seq);

-- Sums, which outlive the spans: the ledger, and the metrics as a snapshot and its increments.
CREATE TABLE IF NOT EXISTS counters (key TEXT PRIMARY KEY, value REAL NOT NULL);
CREATE TABLE IF NOT EXISTS totals (id INTEGER PRIMARY KEY, sums BLOB NOT NULL);

-- Tells this sidecar from any other.
CREATE TABLE IF NOT EXISTS identity AS SELECT hex(randomblob(12)) AS id;
"""

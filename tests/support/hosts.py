"""Small programs that hold the Python plugin, and the spool that they leave."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from runtrace.contract import spool
from runtrace.v1 import runtrace_pb2 as pb

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time, warnings
import runtrace
warnings.simplefilter("ignore", DeprecationWarning)
plugin = runtrace.Plugin()

def work(name):
    with plugin.run(name) as run, run.tool("t"):
        pass

def peak_mib():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
"""


def run_names(spans):
    return Counter(span.name.removeprefix("invoke_agent ") for span in spans if span.run_id)


def spool_folder(address, root=None):
    host, port = address.split(":")
    return Path(root or os.environ["RUNTRACE_SPOOL_DIR"], spool.tcp_folder_name(host, int(port)))


def spool_files(folder):
    return sorted(folder.glob("*.pb"))


def spooled_runs(folder):
    """Fails on a file that is not a whole envelope."""
    envelopes = [pb.ExportEnvelope.FromString(file.read_bytes()) for file in spool_files(folder)]
    return [pb.RunTrace.FromString(run) for envelope in envelopes for run in envelope.runs]


def age_files(folder, seconds=spool.STALE_SECONDS + 1):
    """Instead of waiting that long."""
    for file in spool_files(folder):
        with suppress(FileNotFoundError):
            then = file.stat().st_mtime - seconds
            os.utime(file, (then, then))

"""Builds Prometheus metric families from plain mappings."""

from collections.abc import Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    Exemplar,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from runtrace_sidecar.processors.accounting import BUCKETS, Timings

Samples = Mapping[tuple[str, ...], float] | float
_BOUNDS = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]


def counter(name: str, labels: str, samples: Samples, meaning: str) -> Metric:
    return _fill(CounterMetricFamily(f"runtrace_{name}", meaning, labels=labels.split()), samples)


def gauge(name: str, labels: str, samples: Samples, meaning: str) -> Metric:
    return _fill(GaugeMetricFamily(f"runtrace_{name}", meaning, labels=labels.split()), samples)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples.items() if isinstance(samples, Mapping) else [((), samples)]:
        family.add_metric(labels, value)
    return family


def histogram(
    name: str, labels: str, cells: Mapping[tuple[str, ...], Timings], meaning: str
) -> Metric:
    family = HistogramMetricFamily(f"runtrace_{name}", meaning, labels=labels.split())
    for values, cell in cells.items():
        exemplars = [
            found
            and Exemplar({"trace_id": found.trace_id}, found.duration / 1e9, found.ended_at / 1e9)
            for found in map(cell.exemplars.get, range(len(_BOUNDS)))
        ]
        buckets = zip(_BOUNDS, cell.cumulative_counts(), exemplars, strict=True)
        family.add_metric(values, list(buckets), cell.total_ns / 1e9)  # type: ignore[arg-type]
    return family

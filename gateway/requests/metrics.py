"""Prometheus series. Those that a worker counts have a `worker` label; the rest are this gateway's own."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.fleet.fleet import Fleet

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)

# Each series with its field in the worker's Stats.
GAUGES = {
    "num_requests_running": ("running", "Sequences in the batch."),
    "num_requests_waiting": ("waiting", "Sequences queued for the batch."),
    "kv_cache_usage_perc": ("kv_usage", "Share of the KV cache in use, from 0 to 1."),
    "kv_dir_used_bytes": ("kv_dir_used_bytes", "Size of --kv-dir when the worker last wrote to it."),
}
COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens read, cached ones included."),
    "generation_tokens": ("generation_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prefix_queries", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("prefix_hits", "Tokens found in the prefix cache."),
    "kv_dir_loaded_tokens": ("kv_dir_loaded_tokens", "Tokens loaded from --kv-dir."),
    "kv_dir_written_bytes": ("kv_dir_written_bytes", "Bytes written to --kv-dir."),
    "kv_dir_errors": ("kv_dir_errors", "Damaged files, and reads and writes of --kv-dir that failed."),
    "num_preemptions": ("preemptions", "Sequences sent back to the queue for lack of KV cache."),
    "out_of_memory_steps": ("out_of_memory", "Steps that ran out of memory."),
    "spec_decode_num_draft_tokens": ("guessed_tokens", "Guessed tokens that were checked."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Guessed tokens that were right."),
    "spec_decode_num_model_draft_tokens": ("model_guessed_tokens", "Checked guesses of a draft model or head."),
    "spec_decode_num_model_accepted_tokens": ("model_accepted_tokens", "Those of its guesses that were right."),
    "engine_steps": ("steps", "Forward passes."),
}
# And each with its field in DeviceUse.
DEVICE_GAUGES = {
    "device_memory_used_bytes": ("used_bytes", "Memory in use on the device, by any process."),
    "device_memory_total_bytes": ("total_bytes", "The device's memory."),
    "device_utilization_ratio": ("utilization", "How busy the device is, from 0 to 1."),
}
ALERTED_STATUSES = (429, 500, 503)


class Metrics:
    """The registry behind /metrics, and the series that requests add to."""

    def __init__(self, fleet: Fleet) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(InitialZeros(self, fleet))  # first, so that what it makes is on the same page
        self.registry.register(WorkerSeries(fleet))
        ProcessCollector(registry=self.registry)
        self.first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.between_tokens = TokenGaps()
        self.registry.register(self.between_tokens)
        self.end_to_end = self._histogram("e2e_request_latency", "From a request's arrival to its last token.")
        self.queued = self._histogram("request_queue_time", "Spent in a worker's queue.")
        self.finished = self._counter("request_success", "Choices completed.", "model_name", "finished_reason")
        self.failovers = self._counter("failovers", "Answers that lost their worker.", "model_name")
        self.errors = self._counter("request_errors", "Error replies, and streams that ended in one.", "status")
        self.database_out = Gauge("baton_database_out", "1 while the database is out.", registry=self.registry)

    def _histogram(self, name: str, about: str) -> Histogram:
        return Histogram(f"baton_{name}_seconds", about, ["model_name"], buckets=SECONDS, registry=self.registry)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"baton_{name}", about, labels, registry=self.registry)


class InitialZeros(Collector):
    """A collector that starts the counters at 0, since Prometheus can't see the rise of one that just appears."""

    def __init__(self, metrics: Metrics, fleet: Fleet) -> None:
        self.metrics = metrics
        self.fleet = fleet

    def collect(self) -> list[Metric]:
        metrics = self.metrics
        for status in ALERTED_STATUSES:
            metrics.errors.labels(status)
        for name in {name for worker in self.fleet.workers for name in (*worker.names[:1], *worker.adapters)}:
            for series in (metrics.failovers, metrics.first_token, metrics.end_to_end, metrics.queued):
                series.labels(name)
            for reason in ("stop", "length"):
                metrics.finished.labels(name, reason)
        return []


class TokenGaps(Collector):
    """A histogram that takes many equal observations at once. One call for each token cost a tenth of the gateway."""

    def __init__(self) -> None:
        self._counts: dict[str, list[int]] = defaultdict(lambda: [0] * (len(SECONDS) + 1))
        self._sums: dict[str, float] = defaultdict(float)

    def observe(self, model_name: str, seconds: float, tokens: int) -> None:
        """Record tokens that came together, which share the wait."""
        self._counts[model_name][bisect_left(SECONDS, seconds / tokens)] += tokens
        self._sums[model_name] += seconds

    def collect(self) -> Iterator[Metric]:
        about = "Between two tokens of an answer."
        series = HistogramMetricFamily("baton_inter_token_latency_seconds", about, labels=["model_name"])
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        for name, counts in self._counts.items():
            series.add_metric([name], list(zip(bounds, accumulate(counts), strict=True)), self._sums[name])
        yield series


class WorkerSeries(Collector):
    """The workers' own figures, as of their last health checks."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet

    def collect(self) -> Iterator[Metric]:
        labels = ["worker", "model_name"]
        workers = {(worker.id, worker.names[0] if worker.names else ""): worker for worker in self.fleet.workers}
        up = GaugeMetricFamily("baton_worker_up", "1 if the worker takes new requests, awake or not.", labels=labels)
        restarts = CounterMetricFamily("baton_worker_restarts", "Restarts by this gateway.", labels=labels)
        asleep = GaugeMetricFamily("baton_worker_asleep", "1 if it has given back its memory.", labels=labels)
        wakes = CounterMetricFamily("baton_worker_wakes", "Loads of its model after a sleep.", labels=labels)
        for values, worker in workers.items():
            up.add_metric(values, worker.on_call)
            asleep.add_metric(values, worker.phase == "sleeping")
            wakes.add_metric(values, worker.wakes)
            restarts.add_metric(values, worker.restarts)
        yield from (up, restarts, asleep, wakes)
        # A zero from a worker that is only cut off would read as a reset.
        working = {values: worker for values, worker in workers.items() if worker.state in ("ready", "draining")}
        for family, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, (field, about) in table.items():
                series = family(f"baton_{name}", about, labels=labels)
                for values, worker in working.items():
                    series.add_metric(values, getattr(worker.stats, field))
                yield series
        for name, (field, about) in DEVICE_GAUGES.items():
            gauge = GaugeMetricFamily(f"baton_{name}", about, labels=[*labels, "device"])
            for values, worker in working.items():
                for use in worker.devices:
                    if (value := getattr(use, field)) is not None:
                        gauge.add_metric([*values, use.device], value)
            yield gauge

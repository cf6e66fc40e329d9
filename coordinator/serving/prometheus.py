"""The Prometheus metrics that /metrics exposes."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from coordinator.scheduling.scheduler import Scheduler

_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class PrometheusMetrics:
    """Counters that requests update, and gauges that are read from the scheduler at each scrape."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("localai_requests", "Requests, by outcome", ["model", "outcome"], registry=registry)
        self.tokens = Counter("localai_tokens", "Tokens computed", ["model", "kind"], registry=registry)
        self.first_token_seconds = Histogram(
            "localai_first_token_seconds", "Time to the first token", ["model"], registry=registry, buckets=_BUCKETS
        )
        self.prefix_cache_queries = Counter(
            "localai_prefix_cache_queries", "Prompt tokens, cached or not", ["model"], registry=registry
        )
        self.prefix_cache_hits = Counter(
            "localai_prefix_cache_hits", "Prompt tokens that were cached", ["model"], registry=registry
        )
        self._snapshots = Counter(
            "localai_snapshots", "Snapshot saves and restores", ["model", "operation", "outcome"], registry=registry
        )
        self._queue = Gauge("localai_queued_requests", "Requests waiting for a slot", ["model"], registry=registry)
        self._nodes = Gauge("localai_nodes", "Nodes, by state", ["state"], registry=registry)
        self._deployments = Gauge("localai_deployments", "Deployments", ["model", "state"], registry=registry)
        self._memory = Gauge("localai_device_free_bytes", "Free memory", ["node", "id", "device"], registry=registry)

    def count_snapshot(self, model_name: str, operation: str, is_success: bool) -> None:
        self._snapshots.labels(model_name, operation, "ok" if is_success else "failed").inc()

    def render_exposition(self, scheduler: Scheduler) -> bytes:
        """Update the gauges, and return all metrics in Prometheus's text format."""
        cluster = scheduler.cluster
        for gauge in (self._queue, self._nodes, self._deployments, self._memory):
            gauge.clear()
        for name in scheduler.models:
            self._queue.labels(name).set(len(scheduler.get_model_state(name)[0].queue))
        for state, deployment in scheduler.list_deployments():
            self._deployments.labels(deployment.model.name, state.phase).inc()
        for view in [*cluster.nodes.values(), *cluster.departed.values()]:
            self._nodes.labels(view.state).inc()
        for view in cluster.nodes.values():
            for device in view.worker_status.devices:
                self._memory.labels(view.name, view.id, device.name).set(device.free_bytes)
        return generate_latest(self._registry)

"""A three-node cluster and its reference servers, on which the differential test runs one configuration at a time."""

import json
import random
import time

from tests.differential.comparison import ReferenceServer, run_workload
from tests.differential.configurations import CONTEXT_SIZE, SPLIT_SETTINGS
from tests.differential.models import MODEL_KINDS
from tests.differential.workload import generate_rounds
from tests.support.client_helpers import LONG_HEARTBEAT_TIMEOUTS, get_warnings, restart_node
from tests.support.harness import wait_until
from tests.support.oracle import register_model, unload_model
from worker.protocol.layout import ContextConfig

_REFERENCE_FLAGS = ("-c", CONTEXT_SIZE, "-np", 1, "-t", 1, "--no-repack", "--cache-ram", 0, "--device", "none")


class DifferentialCluster:
    def __init__(self, harness, worker_env=None, **coordinator_env):
        """`worker_env` applies to the first worker."""
        self._harness = harness
        self._options_path = harness.directory / "engine-options.json"
        self._model_kind = None
        self._model_files = {}
        self._reference = None
        harness.env |= {"LOCALAI_THREADS": "1", "ENGINE_OPTIONS_PATH": str(self._options_path)}
        harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
        options = ("--context-size", CONTEXT_SIZE)
        self.server = harness.start_coordinator(*options, module="tests.differential.coordinator", **coordinator_env)
        harness.start_worker("a", **worker_env or {})
        harness.start_worker("b")
        self.server.wait_live("a", "b")

    def _select_model(self, model_kind):
        """Write the model if it is new, and replace the reference server with one for this model."""
        if model_kind not in self._model_files:
            self._model_files[model_kind] = MODEL_KINDS[model_kind].write_files(self._harness.directory / model_kind)
            model_path, settings = self._model_files[model_kind]
            for split, split_settings in SPLIT_SETTINGS.items():
                register_model(self._harness, f"{model_kind}-{split}", model_path, **settings, **split_settings)
        if model_kind != self._model_kind:
            if self._reference:
                self._reference.server.kill()
            server = self._harness.start_llama_server(self._model_files[model_kind][0], *_REFERENCE_FLAGS)
            self._model_kind, self._reference = model_kind, ReferenceServer(server)

    def run_case(self, model_kind, split, seed, request_count, configuration=None, events=("unload",)):
        """Load the model, run a workload and return its report. Without `configuration`, the planner chooses."""
        self._select_model(model_kind)
        rounds = generate_rounds(seed, request_count, self._reference.get_completion, events)
        self._options_path.unlink(missing_ok=True)
        if options := configuration and configuration.choose_options(random.Random(f"{configuration} {seed}")):
            self._options_path.write_text(json.dumps(options))
        model_name = f"{model_kind}-{split}"
        deployment, start_time = None, 0

        def load_model():
            nonlocal deployment, start_time
            self.server.http.post("/api/models/load", json={"model": model_name}).raise_for_status()
            deployment, start_time = self._get_deployment(model_name), time.time()
            wait_until(lambda: self._get_deployment(model_name)["ready_engines"] == deployment["engines"])

        def check_deployment():
            assert get_warnings(self.server, start_time) == []
            assert self._get_deployment(model_name)["id"] == deployment["id"], "the engine failed and was replaced"

        def run_event(event):
            check_deployment()
            if event == "unload":
                unload_model(self.server, model_name)
            else:
                process = self._harness.processes[name := event.removeprefix("restart ")]
                join_count = process.log.count("Joined main")
                restart_node(process)
                if name != "main":  # the coordinator may still list the worker's previous process as live
                    wait_until(lambda: process.log.count("Joined main") > join_count, 120)
                self.server.wait_live("main", "a", "b")
            load_model()

        try:
            load_model()
            self._check_engine(model_kind, split, options)
            report = run_workload(self.server, model_name, rounds, self._reference, deployment["slots"], run_event)
            check_deployment()
        finally:
            unload_model(self.server, model_name)
        return report

    def _get_deployment(self, model_name):
        (deployment,) = (
            candidate
            for candidate in self.server.get_cluster_status()["deployments"]
            if model_name in candidate["models"]
        )
        return deployment

    def _check_engine(self, model_kind, split, options):
        """Check that the engine process has the options that the test is meant to cover."""
        engine = max(self.server.list_children("llama-server"), key=lambda process: process.create_time())
        flags = dict(zip(arguments := engine.cmdline(), arguments[1:], strict=False))
        draft_kinds = [kind for kind in flags.get("--spec-type", "").split(",") if kind.startswith("draft-")]
        assert draft_kinds == [f"draft-{kind}" for kind in [MODEL_KINDS[model_kind].draft_kind] if kind]
        assert flags.get("-sm", "layer" if "--rpc" in flags else "single") == split
        if context_config := options and options["context_config"]:
            attention = "flash" if "LLAMA_KV_ROWS_DISABLE" in engine.environ() else "rows"
            assert ("plain" if flags["-fa"] == "off" else attention) == context_config["attention"]
            config = ContextConfig(**context_config)
            assert len(self.server.list_children("llama-server")) == config.engine_count
            assert (int(flags["-c"]), int(flags["-np"])) == (
                config.per_engine.kv_cache_tokens,
                config.per_engine.sequence_count,
            )
            assert int(flags["--ctx-checkpoints"]) == context_config["checkpoint_count"]

"""Chats whose responses are compared with those of a plain llama-server, for the tests of snapshots."""

from tests.differential.comparison import TOLERANCE, ReferenceServer, build_body, measure_error
from tests.support.oracle import REFERENCE_FLAGS
from worker.common.settings import get_snapshots_dir


class CheckedChats:
    def __init__(self, harness, server, model_paths):
        self._harness, self._server, self._model_paths, self._references = harness, server, model_paths, {}

    def get_reference(self, model):
        if model not in self._references:
            flags = ("-c", 16384, *REFERENCE_FLAGS)
            server = self._harness.start_llama_server(self._model_paths[model], *flags, name=f"plain-{model}")
            self._references[model] = ReferenceServer(server)
        return self._references[model]

    def send_unchecked(self, model, messages, key=None, **options):
        headers = {"x-api-key": key} if key else {}
        body = build_body(messages, model=model, **options)
        response = self._server.http.post("/v1/chat/completions", json=body, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()

    def check_response(self, model, messages, response):
        """Assert that `response` has the reference's logprobs, and return the cached fraction of its prompt."""
        assert measure_error(response["choices"][0], self.get_reference(model).get_choice(messages)) < TOLERANCE
        return response["usage"]["prompt_tokens_details"]["cached_tokens"] / response["usage"]["prompt_tokens"]

    def send_chat(self, model, messages, key=None):
        return self.check_response(model, messages, self.send_unchecked(model, messages, key))


def list_snapshot_files(harness, node):
    return sorted(get_snapshots_dir(harness.directory / node).glob("*/*"))

"""Translates embedding and rerank requests, and their responses."""

import base64

import msgspec
import numpy as np
from numpy.typing import NDArray

from coordinator.api.chat import parameters
from coordinator.errors import make_invalid_error
from coordinator.serving.engine_request import Body, EngineRequest, ResponseRewriter


def translate_embeddings(request: EngineRequest) -> None:
    model = request.model
    if not model.is_embedding:
        advice = "Set `embeddings: true` in its YAML to use it so."
        raise make_invalid_error(f"{model.name} is not an embedding model. {advice}", "model")
    model_dimensions = model.metadata.speculative.hidden_size
    dimensions = request.body.pop("dimensions", None) or model_dimensions
    if dimensions > model_dimensions:
        raise make_invalid_error(
            f"`dimensions` is {dimensions}, but the embeddings of {model.name} have only {model_dimensions}.",
            "dimensions",
        )
    parameters.filter_parameters(request, ("input", "encoding_format", "embd_normalize"))
    if dimensions < model_dimensions:
        request.rewriter = _DimensionsRewriter(dimensions, as_base64=request.body.get("encoding_format") == "base64")
        request.body["encoding_format"] = "base64"


def translate_rerank(request: EngineRequest) -> None:
    model = request.model
    if not model.is_reranker:
        advice = "If it is one, set `reranking: true` in its YAML."
        raise make_invalid_error(f"{model.name} is not a reranking model. {advice}", "model")
    if request.body.pop("return_documents", None):
        request.rewriter = _DocumentsRewriter(request.body["documents"])
    parameters.filter_parameters(request, ("query", "documents", "top_n"))


def decode_vectors(response: Body, dimensions: int | None = None) -> NDArray[np.float32]:
    """Decode a response's base64 embeddings. With `dimensions`, truncate and L2-normalise them, as OpenAI does."""
    items = msgspec.json.decode(response["data"])
    vectors = np.stack([np.frombuffer(base64.b64decode(item["embedding"]), np.float32)[:dimensions] for item in items])
    if dimensions:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


class _DimensionsRewriter(ResponseRewriter):
    def __init__(self, dimensions: int, *, as_base64: bool) -> None:
        self._dimensions = dimensions
        self._as_base64 = as_base64

    def rewrite_response(self, response: Body) -> Body:
        # msgspec writes bytes in base64.
        vectors = [
            vector.tobytes() if self._as_base64 else vector.tolist()
            for vector in decode_vectors(response, self._dimensions)
        ]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return response | {"data": data}


class _DocumentsRewriter(ResponseRewriter):
    def __init__(self, documents: list[str]) -> None:
        self._documents = documents

    def rewrite_response(self, response: Body) -> Body:
        for result in response["results"]:
            result["document"] = {"text": self._documents[result["index"]]}
        return response

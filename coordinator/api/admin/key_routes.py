"""The routes that add, list and revoke named API keys."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from pydantic import BaseModel, Field

from coordinator.api.http.auth import ADMIN_PREFIX
from coordinator.api.http.openapi import describe_body
from coordinator.api.http.request_body import read_json_body
from coordinator.api.http.streaming_response import make_json_response, make_no_store_response
from coordinator.key_store import KeyEntry, KeyStore


class KeyRequest(BaseModel, extra="forbid"):
    name: Annotated[str, Field(max_length=200)]


class KeyList(Struct):
    keys: list[KeyEntry]
    requires_key: bool


class KeyReference(Struct):
    name: str


class NewKey(KeyReference):
    key: str
    """The secret, which is not stored and cannot be shown again."""
    is_first: bool
    """Whether the API accepted requests without a key until now."""


def create_key_router(keys: KeyStore) -> APIRouter:
    router, path = APIRouter(tags=["Keys"]), f"{ADMIN_PREFIX}/keys"

    async def read_name(request: Request) -> str:
        return (await read_json_body(request, KeyRequest)).name

    @router.get(path, summary="The keys, with their usage")
    async def list_keys() -> Response:
        return make_json_response(KeyList(keys.list_keys(), keys.requires_key))

    @router.post(path, summary="Add a named API key", openapi_extra=describe_body(KeyRequest))
    async def add_key(request: Request) -> Response:
        name, is_first = await read_name(request), not keys.requires_key
        return make_no_store_response(NewKey(*await keys.add_key(name), is_first))

    @router.post(
        f"{path}/revoke", summary="Revoke a key, and end its requests", openapi_extra=describe_body(KeyRequest)
    )
    async def revoke_key(request: Request) -> Response:
        return make_json_response(KeyReference(await keys.revoke_key(await read_name(request))))

    return router

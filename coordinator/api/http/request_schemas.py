"""Base classes and field types of the request schemas in each API's `protocol.py`.

A schema validates the types of its fields, and `chat/parameters.py` filters the other fields. Class names and class
docstrings are public, because they appear in the OpenAPI document.
"""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

T = TypeVar("T")  # with a `type` statement, each use of Items would become a named schema in the OpenAPI document
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first invalid item. By default, a million items could give a million errors."""
Int32Count = Annotated[int, Field(ge=-1, lt=2**31)]
JsonObject = dict[str, Any]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class ModelRequest(Open):
    model: str | None = Field(None, description="May be left out when there is only one model.")


class Generation(ModelRequest):
    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Int32Count | None = None

"""Converts the content parts of a message, in any protocol, to Chat Completions content parts."""

import base64
import re

from coordinator.api.chat.fields import get_objects, get_optional, get_required
from coordinator.errors import ApiError, make_unsupported_error
from coordinator.serving.engine_request import Body, EngineRequest

MEDIA_PART_TYPES = ("image_url", "input_audio", "input_video", "video_url")
"""The part types that the engine passes to the multimodal projector. A part's file is under its type as the key."""
_TEXT_TYPES = re.compile(r"text/|application/(json|xml|yaml|x-yaml|toml|javascript)\b")

Content = str | list[Body]


def make_text_part(text: str) -> Body:
    return {"type": "text", "text": text}


def to_parts(content: Content) -> list[Body]:
    return content if isinstance(content, list) else [make_text_part(content)] if content else []


def join_contents(*contents: Content) -> Content:
    """Concatenate `contents`. Return one string with blank lines as separators, or a list if any part is not text."""
    parts = [part for content in contents for part in to_parts(content)]
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts if part["text"])
    return parts


def read_content(request: EngineRequest, parent: Body, name: str = "content", *, from_tool: bool = False) -> Content:
    """Return the converted content of `parent[name]`.

    With `from_tool`, a note replaces each unsupported part. A tool result stays in the history, so an error would
    fail every later request of the agent.
    """
    content = get_optional(parent, name, str, list) or ""
    if isinstance(content, str):
        return content
    parts = []
    for part in get_objects(parent, name):
        try:
            parts += convert_part(request, part)
        except ApiError as error:
            if not from_tool or error.code != "unsupported_parameter":
                raise
            request.ignored_fields.add(str(error.param))
            parts.append(make_omission_note(error))
    return join_contents(parts) if from_tool else parts


def make_omission_note(error: ApiError) -> Body:
    """Return the text part that replaces an unreadable part of a tool's result."""
    return make_text_part(f"[A part of this result was left out. {error}]")


def convert_part(request: EngineRequest, part: Body) -> list[Body]:
    match part_type := get_required(part, "type", str):
        case "text" | "input_text" | "output_text":
            return [make_text_part(get_required(part, "text", str))]
        case "refusal":
            return [make_text_part(get_required(part, "refusal", str))]
        case "image" | "input_image":
            return [make_media_part(request, "image_url", {"url": _get_image_url(part)}, part_type)]
        case "image_url" | "input_audio" | "input_video" | "video_url":
            file = get_required(part, part_type, dict, str)
            return [make_media_part(request, part_type, {"url": file} if isinstance(file, str) else file, part_type)]
        case "document" | "search_result":
            return _convert_document(request, part)
        case "file" | "input_file":
            return [_convert_file(get_required(part, "file", dict) if part_type == "file" else part, part_type)]
        case "tool_reference":
            name = get_optional(part, "tool_name", str) or get_required(part, "name", str)
            if "tool_reference" in request.model.template:
                return [{"type": "tool_reference", "name": name}]
            return [make_text_part(f"The tool {name} is available.")]
    raise make_unsupported_error(part_type[:60], "a model cannot read content of this type")


def make_media_part(request: EngineRequest, part_type: str, file: Body, param: str) -> Body:
    """Return a media part for `file`. Raise ApiError for the field `param` if the model has no projector."""
    if not request.model.mmproj:
        raise make_unsupported_error(param, f"{request.model.name} reads only text, because it has no `mmproj`")
    key = "data" if part_type != "image_url" and "data" in file else "url"
    return {"type": part_type, part_type: {"url": get_required(file, key, str)}}


def _get_image_url(part: Body) -> str:
    source = get_optional(part, "source", dict) or {}
    if source.get("type") == "base64":  # the engine detects the format from the bytes
        return f"data:image/*;base64,{get_required(source, 'data', str)}"
    if url := get_optional(source, "url", str) or get_optional(part, "image_url", str):
        return str(url)
    raise make_unsupported_error(part["type"], "this server stores no files; give the image itself, or its URL")


def _convert_document(request: EngineRequest, part: Body) -> list[Body]:
    if (get_optional(part, "citations", dict) or {}).get("enabled"):
        request.ignored_fields.add("citations")
    source = get_required(part, "source", dict, str)
    headings = [get_optional(part, "title", str), get_optional(part, "context", str)]
    if isinstance(source, str):  # a search result, whose `source` is its location
        headings, content = [*headings, source], read_content(request, part)
    elif source.get("type") == "content":
        content = read_content(request, source)
    elif source.get("type") == "text":
        content = get_required(source, "data", str)
    elif source.get("type") == "base64":
        content = _decode_text_file(
            get_required(source, "media_type", str), get_required(source, "data", str), "document"
        )
    else:
        raise make_unsupported_error(
            "document", f"its source is of type {str(source.get('type'))[:60]}; give its text instead"
        )
    return _wrap_document(headings, content)


def _convert_file(file: Body, part_type: str) -> Body:
    match = re.match(r"data:([^;,]*)[^,]*;base64,", data := get_optional(file, "file_data", str) or "")
    if not match:
        raise make_unsupported_error(part_type, "only a text file can be read, given as a `data:` URL in `file_data`")
    filename = get_optional(file, "filename", str)
    return _wrap_document([filename], _decode_text_file(match[1], data[match.end() :], part_type))[0]


def _decode_text_file(media_type: str, data: str, part_type: str) -> str:
    if not _TEXT_TYPES.match(media_type.lower()):
        raise make_unsupported_error(
            part_type, f"a file of type {media_type[:60]} cannot be read; give its text instead"
        )
    try:
        return base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        raise make_unsupported_error(part_type, "its data is not UTF-8 text in base64") from None


def _wrap_document(headings: list[str | None], content: Content) -> list[Body]:
    header = "\n".join(["<document>", *filter(None, headings)])
    return to_parts(join_contents(header, content, "</document>\n"))

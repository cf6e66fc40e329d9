"""An MCP server on standard input and output. Its one tool returns the text that is given as the argument."""

import json
import sys

TOOL = {
    "name": "lamp_on",
    "description": "Switches on the lamp in a room.",
    "inputSchema": {"type": "object", "properties": {"room": {"type": "string"}}, "required": ["room"]},
    "annotations": {"readOnlyHint": True},
}


def handle_request(method, params):
    if method == "initialize":
        about = {"name": "house", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"{params['arguments']['room']}: {sys.argv[1]}"}]}
    return {"tools": [TOOL]} if method == "tools/list" else None


for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        result = handle_request(request["method"], request.get("params"))
        outcome = {"result": result} if result else {"error": {"code": -32601, "message": "There is no such method."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)

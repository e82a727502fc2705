"""An MCP server on the official SDK that lists one tool a page and keeps a ledger of its calls.

It speaks on stdio, or over HTTP on the port that it is given.
"""

import json
import os
import sys

import anyio
import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

NAMES = ["user.get", "user_get", "crash", "hang", "fail"]
SCHEMA = {"type": "object", "anyOf": [{"required": ["id"]}, {"required": ["email"]}]}


async def list_tools(_context, params):
    page = int(params.cursor) if params and params.cursor else 0
    hints = types.ToolAnnotations(read_only_hint=True)
    tool = types.Tool(name=NAMES[page], input_schema=SCHEMA, annotations=hints)
    cursor = str(page + 1) if page + 1 < len(NAMES) else None
    return types.ListToolsResult(tools=[tool], next_cursor=cursor)


async def call_tool(context, params):
    with open("ledger", "a") as ledger:  # noqa: ASYNC230
        print(params.name, file=ledger)
    if params.name == "crash":
        os._exit(1)
    if params.name == "hang":
        await anyio.sleep_forever()
    seen = {
        "name": params.name,
        "arguments": params.arguments,
        "meta": context.params["_meta"],
        "pid": os.getpid(),
        "env": dict(os.environ),
        "headers": dict(context.request.headers) if context.request else {},
    }
    text = types.TextContent(type="text", text=json.dumps(seen))
    return types.CallToolResult(content=[text], is_error=params.name == "fail")


async def serve_stdio():
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


server = Server("ledger", on_list_tools=list_tools, on_call_tool=call_tool)
if len(sys.argv) > 1:
    uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[1]))
else:
    anyio.run(serve_stdio)

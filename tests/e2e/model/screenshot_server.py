"""An MCP server whose one tool returns a PNG of about 120 KB."""

import random
import struct
import zlib

from mcp.server.mcpserver import Image, MCPServer

SIDE_PIXELS = 200
server = MCPServer("screen")


def build_chunk(kind, data):
    return (
        struct.pack(">I", len(data))
        + kind
        + data
        + struct.pack(">I", zlib.crc32(kind + data))
    )


@server.tool()
def capture() -> Image:
    """Take a screenshot."""
    header = struct.pack(">IIBBBBB", SIDE_PIXELS, SIDE_PIXELS, 8, 2, 0, 0, 0)
    rows = b"".join(
        b"\0" + random.randbytes(3 * SIDE_PIXELS) for _ in range(SIDE_PIXELS)
    )
    chunks = (
        build_chunk(b"IHDR", header)
        + build_chunk(b"IDAT", zlib.compress(rows))
        + build_chunk(b"IEND", b"")
    )
    return Image(data=b"\x89PNG\r\n\x1a\n" + chunks, format="png")


server.run()

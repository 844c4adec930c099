import sys
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("camera")


@server.tool(structured_output=False)
def snapshot():
    """Takes a photo."""
    return ["a photo", Image(Path(sys.argv[1]))]


server.run()

import os
import signal
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, EmbeddedResource, ImageContent, ResourceLink, TextResourceContents

server = MCPServer("arithmetic")


@server.tool()
def divide(a: int, b: int) -> int:
    """Divides two numbers."""
    return a // b


@server.tool()
def fetch() -> CallToolResult:
    """Returns each kind of part."""
    file = EmbeddedResource(resource=TextResourceContents(uri="repo://a.md", text="the file"))
    parts = [file, ResourceLink(name="b", uri="repo://b.md"), ImageContent(data="AAAA", mime_type="image/png")]
    variables = [os.environ.get(name) for name in ("NAMED", "NOT_NAMED")]
    return CallToolResult(content=parts, structured_content={"variables": variables})


@server.tool()
def crash(unless: str, freezes: bool = False) -> str:
    """Exits or freezes, unless that file is there. It makes the file if it can."""
    if not Path(unless).exists():
        if Path(unless).parent.exists():
            Path(unless).touch()
        os.kill(os.getpid(), signal.SIGSTOP if freezes else signal.SIGKILL)
    return "alive"


if __name__ == "__main__":
    if Path(os.environ.get("BROKEN_BY", "/nowhere")).exists():
        raise SystemExit("cannot start")
    server.run()

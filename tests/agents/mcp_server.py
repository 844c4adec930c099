from mcp.server.mcpserver import MCPServer

server = MCPServer("arithmetic")


@server.tool()
def divide(a: int, b: int) -> int:
    """Divides two numbers."""
    return a // b


if __name__ == "__main__":
    server.run()

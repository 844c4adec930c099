"""Starts SGLang's server with the token as its keys, and with a route that describes its NCCL."""

import os
import runpy
import sys

if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import app
    from tandem_transfer import describe_nccl

    app.get("/tandem_describe_nccl")(describe_nccl)
    if token := os.environ.get("TANDEM_TOKEN", "").strip():  # it takes keys only as flags, which `ps` would show
        sys.argv += [f"--api-key={token}", f"--admin-api-key={token}"]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)

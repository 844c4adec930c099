"""Starts SGLang's server with the token as its keys. It takes those only as flags, which `ps` would show."""

import os
import runpy
import sys

if __name__ == "__main__":
    if token := os.environ.get("TANDEM_TOKEN", "").strip():
        sys.argv += [f"--api-key={token}", f"--admin-api-key={token}"]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)

"""Uploads, against a hub on loopback that keeps what is committed to it."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import peft
import pytest

from tandem import TandemError


class MockHub(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address = f"http://127.0.0.1:{self.server.server_port}"
        answer = {}
        if self.path == "/api/repos/create":
            self.server.repos.append(json.loads(body))
            answer = {"url": f"{address}/me/{json.loads(body)['name']}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]}
        elif "/commit/" in self.path:
            parts = [json.loads(line)["value"] for line in body.splitlines()]
            self.server.commits.append({one["path"]: base64.b64decode(one["content"]) for one in parts[1:]})
            answer = {"commitUrl": f"{address}/me/out/commit/{'a' * 40}", "commitOid": "a" * 40}
        known = self.headers["Authorization"] == "Bearer let-me-in" or "validate-yaml" in self.path
        self.send_response(200 if known else 401)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args): ...


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.repos = []
        server.commits = []
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_checkpoints_and_the_model_are_uploaded_without_the_runs_records(make_trainer, hub, tmp_path):
    out = tmp_path / "out"
    trainer = make_trainer({"push_to_hub": True, "hub_token": "let-me-in", "hub_private_repo": True, "save_steps": 1})
    assert trainer.hub_model_id == "me/out"
    assert hub.repos[0].get("private") or hub.repos[0]["visibility"] == "private"
    trainer.train()
    weights = [(out / f"checkpoint-{update}" / "model.safetensors").read_bytes() for update in (1, 2)]
    assert [commit["model.safetensors"] for commit in hub.commits] == weights
    trainer.save_model()
    trainer.push_to_hub(dataset_name="me/sums", tags=["maths"])
    assert len(hub.commits) == 4
    last = hub.commits[-1]
    assert last["model.safetensors"] == weights[-1]
    assert not [name for commit in hub.commits for name in commit if "/" in name or name.startswith("run.")]
    assert not [name for name, content in last.items() if b"let-me-in" in content]
    card = huggingface_hub.ModelCard(last["README.md"].decode())
    assert (card.data.datasets, card.data.tags[-1], card.data.base_model) == ("me/sums", "maths", None)


@pytest.mark.parametrize("by_peft", [False, True])
def test_the_card_of_an_adapter_on_a_local_model_has_no_path_in_its_metadata(make_trainer, hub, model_dir, by_peft):
    trainer = make_trainer({"hub_token": "let-me-in"}, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
    if by_peft:
        trainer.model.save_pretrained(trainer.args.output_dir)
    trainer.push_to_hub()
    card = huggingface_hub.ModelCard(hub.commits[-1]["README.md"].decode())
    assert model_dir not in card.data.to_yaml() and ("lora" if by_peft else "grpo") in card.data.tags


def test_a_refused_upload_is_heard_of_before_training_and_costs_no_run(make_trainer, hub, caplog):
    trainer = make_trainer({"push_to_hub": True, "hub_token": "wrong"})
    assert "push_to_hub: nothing was uploaded" in caplog.text
    trainer.train()
    with pytest.raises(TandemError, match="hf auth login"):
        trainer.push_to_hub()
    assert not hub.commits

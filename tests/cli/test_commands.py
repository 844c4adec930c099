import json
import os
import pty
import select
import shutil
import subprocess
import sys

import pytest
import safetensors.torch

from tandem.cli import main
from tandem.engine import decoder
from tandem.trainer.learner import Learner
from tests import preloaded

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from tandem.cli import main; sys.exit(main())"
# One interpreter tries them all, and prints the status, the errors and whether a run folder was made.
EACH_WITHOUT_TORCH = """
import contextlib, io, json, os, sys, traceback
sys.modules["torch"] = None
from tandem.cli import main

for folder, flags in json.loads(sys.argv[1]):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = main(["train", os.path.abspath("config.toml"), *flags])
        except BaseException:
            status = traceback.format_exc()
    print(json.dumps([status, errors.getvalue(), os.path.exists("run")]))
"""
MISTAKES = [
    (["--rollout.group_sise", "4"], "rollout.group_sise: unknown key. Did you mean 'group_size'?"),
    (["--optimizer.lr=fast"], "optimizer.lr: should be a valid number, not 'fast'"),
    (["--run.steps"], "--run.steps needs a value"),
    (["--data.train", "row.jsonl"], "data.train"),
    (["--data.train", "none"], "data.train: is required"),
    (["--data.prompt_column", "question"], "answer"),
    (["--model.name", "./tiyn"], "model.name: there is no folder"),
    (["--model.name", "."], "has no config.json. Did you mean"),
    (["--model.name", "nobody/nothing"], "model.name: 'nobody/nothing' is not a folder"),
    (["--rewards.0.function", "rewards.py:count_of_b"], "count_of_a"),
    (["--rewards.1.model", "./judge"], "rewards.1.model: there is no folder"),
    (["--rewards", "[]"], "rewards: at least one is required"),
    (["--slurm.trainer_nodes", "2", "--generator.engine", "vllm"], "has no package vllm"),
    (["--run.dir", "rows.jsonl/run"], "run.dir"),
]


@pytest.fixture(scope="module")
def outcomes(original_project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    cases = [(str(shutil.copytree(original_project, folder / str(n))), flags) for n, (flags, _) in enumerate(MISTAKES)]
    printed = subprocess.check_output([sys.executable, "-c", EACH_WITHOUT_TORCH, json.dumps(cases)], text=True)
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize("case", range(len(MISTAKES)), ids=[" ".join(flags) for flags, _ in MISTAKES])
def test_a_mistake_exits_2_before_pytorch_is_imported(outcomes, case):
    status, errors, made_run_folder = outcomes[case]
    assert (status, "Traceback" in errors, made_run_folder) == (2, False, False), errors
    assert MISTAKES[case][1] in errors


def test_the_process_exits_with_that_status(project):
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "train", project, "--run.steps"], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (2, False)


def test_help_needs_no_pytorch():
    assert "check" in subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, "--help"], text=True)


def test_a_damaged_model_is_a_clear_error(project, capsys):
    def error(*flags):
        assert main(["train", str(project), *flags]) == 2
        return capsys.readouterr().err

    assert "rollout.max_new_tokens: 1024 leaves no room" in error("--rollout.max_new_tokens", "1024")
    assert "no layer is named 'qproj'" in error("--lora.target_modules", '["v_proj", "qproj"]')
    file = project.parent / "tiny/model.safetensors"
    weights = {
        name: value.clone() for name, value in safetensors.torch.load_file(file).items() if name != "lm_head.weight"
    }
    safetensors.torch.save_file(weights, file)
    assert "such as lm_head.weight" in error()
    file.write_bytes(file.read_bytes()[:5000])
    assert "cannot load the weights" in error()
    for file in (project.parent / "tiny").glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in error()


def test_train_prints_a_line_for_each_step_and_answers_before_and_after(project, capsys):
    assert main(["train", str(project), "--data.eval", str(project.with_name("rows.jsonl"))]) == 0
    out = capsys.readouterr().out
    assert sum(line.startswith("step ") and line.endswith(" left") for line in out.splitlines()) == 3
    assert out.count("  before ") == out.count("  after  ") == 3
    assert "Held-out reward: " in out and "\x1b" not in out


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_with_the_time_left(project):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tandem", "train", str(project)]
    terminal = {"TERM": "xterm", "COLUMNS": "120"}
    screen = b""
    with preloaded.start(command, os.ttyname(theirs), project.with_name("errors"), variables=terminal) as process:
        while process.is_alive() or select.select([ours], [], [], 0)[0]:
            if select.select([ours], [], [], 0.1)[0]:
                screen += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert process.exitcode == 0, project.with_name("errors").read_text()
    assert "━" in screen.decode() and " left" in screen.decode()


def test_eval_repeats_the_runs_own_evaluations(project, capsys):
    flags = ["--data.eval", str(project.with_name("rows.jsonl")), "--eval.temperature", "1", "--eval.samples", "2"]
    main(["train", str(project), *flags])
    lines = [json.loads(line) for line in (project.parent / "run/metrics.jsonl").read_text().splitlines()]
    assert lines[0]["eval/reward"] != lines[-1]["eval/reward"]
    for model, line in (("tiny", lines[0]), ("run/model", lines[-1])):
        capsys.readouterr()
        assert main(["eval", str(project), *flags, "--model.name", str(project.parent / model)]) == 0
        assert json.loads(capsys.readouterr().out)["eval/reward"] == line["eval/reward"]
    assert main(["eval", str(project)]) == 2


def test_generate_is_seeded_and_needs_no_data(project, capsys):
    def generate(seed, *flags):
        command = ["generate", str(project), *flags, "--prompt", "--1 + 1", "--run.seed", seed, "--data.train", "none"]
        assert main(command) == 0
        return capsys.readouterr().out

    assert generate("1") == generate("1") != generate("2")
    assert generate("1", "--greedy") == generate("2", "--greedy")
    assert main(["generate", str(project), "--prompt", "a" * 2000]) == 2


def test_check_shows_the_evidence(project, capsys):
    project.with_name("rows.jsonl").write_text(json.dumps({"prompt": "[bold]x[/] \x1b[2J"}) + "\n")
    assert main(["check", str(project)]) == 0
    out = capsys.readouterr().out
    for part in ("largest gap 0 ", "against transformers", "<s>assistant:", "Samples truncated: ", "learning signal: "):
        assert part in out
    assert out.count("  reward ") == 16
    assert "[bold]x[/] \\x1b[2J" in out and "\x1b" not in out
    assert not (project.parent / "run").exists()


@pytest.mark.parametrize(("dtype", "advises"), [("auto", True), ("bfloat16", False)])
def test_check_says_where_bfloat16_would_be_faster(project, capsys, monkeypatch, dtype, advises):
    monkeypatch.setattr("tandem.cli.check.is_faster_in_bfloat16", lambda: True)
    assert main(["check", str(project), "--model.dtype", dtype]) == 0
    out = capsys.readouterr().out
    assert "largest gap 0 " in out and ("faster in bfloat16" in out) == advises


def test_check_takes_a_config_with_more_updates_than_it_has_samples(project, capsys):
    assert main(["check", str(project), "--rollout.prompts_per_step=8", "--algorithm.updates_per_batch=32"]) == 0
    assert capsys.readouterr().out.count("  reward ") == 16


@pytest.mark.parametrize("side", ["generator", "transformers"])
def test_check_fails_where_a_side_is_wrong(project, capsys, monkeypatch, side):
    if side == "generator":
        advance = decoder.advance
        monkeypatch.setattr(decoder, "advance", lambda rows, logits, *rest: advance(rows, logits * 1.00001, *rest))
    else:
        logprobs = Learner.transformers_logprobs
        monkeypatch.setattr(Learner, "transformers_logprobs", lambda self, groups, _: logprobs(self, groups, 1.1))
    assert main(["check", str(project)]) == 1
    (failure,) = (line for line in capsys.readouterr().out.splitlines() if "FAILED" in line)
    assert side in failure

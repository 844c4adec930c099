"""Checks that the working tree trains the same weights as a commit, byte for byte, and resumes that commit's runs.

Every file of each run folder is compared, as tests/resume/compare.py describes.

Each side trains all its runs in one process of this interpreter. The exit status is 1 if any case differs or fails.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STEPS = 6
NOT_OF_THE_TRAINING = ("config.json", "tokenizer.json", "tokenizer_config.json", "config.toml")
STOP_STEP = 3
TINY = {"run.steps": STEPS, "run.threads": 1}
KL = {"algorithm.beta": 0.1}
LORA = {"lora.rank": 4}
LAG = {"rollout.max_lag": 1, "generator.placement": "shared"}
UPDATES = {"algorithm.iterations": 2, "algorithm.updates_per_batch": 2}
EVALUATED = {"data.eval": "rows.jsonl", "run.eval_every": 2}
PLATEAU = {"optimizer.schedule": "reduce_lr_on_plateau", "optimizer.schedule_args": {"patience": 0, "factor": 0.5}}
SETTINGS = {
    "plain": {},
    "lora": LORA,
    "kl": KL,
    "lag": LAG,
    "lag-kl": LAG | KL,
    "lag-2-lora-kl-updates": LAG | LORA | KL | UPDATES | {"rollout.max_lag": 2},
    "resampling": {"rollout.resample_rounds": 2, "rollout.max_new_tokens": 4},
    "servers": LAG | {"generator.placement": "separate"},
    "two-shards": KL | {"trainer.parallel.shard": 2},
    "plateau": EVALUATED | PLATEAU,
    "agent": LAG | KL | EVALUATED | {"rollout.agent": "episodes.py:play", "rollout.max_new_tokens": 64},
    "tool": {"rollout.tools": ["episodes.py:double"], "model.name": "caller", "rollout.max_new_tokens": 96},
}
# In these, the commit stops midway and the working tree goes on. The result must be that of the commit's whole run.
RESUMED = {f"{name}-resumed": name for name in SETTINGS if name not in ("lora", "kl", "servers", "two-shards")}
EPISODES = '''
async def play(episode):
    messages = list(episode.messages)
    first = await episode.chat(messages, max_tokens=8)
    if len(first["content"]) % 2:  # a rewritten history makes the episode fork
        first = {"role": "assistant", "content": "something else"}
    second = await episode.chat([*messages, first, {"role": "user", "content": "sure?"}], max_tokens=8)
    return float(len(set(second["content"])))


def double(a: int) -> int:
    """Doubles a number.

    Args:
        a: The number.
    """
    return 2 * a


def count_of_a(completions, **kwargs):
    texts = [each if isinstance(each, str) else "".join(part["content"] for part in each) for each in completions]
    return [float(text.count("a")) for text in texts]
'''


def train_all(source: Path, runs: Path, project: Path, cases: list[str], stop_midway: bool) -> None:
    """Trains each case with the Tandem in `source`, and writes what it saw to `runs/CASE.json`."""
    import tandem

    class Steps(tandem.Callback):
        def __init__(self, last: int | None) -> None:
            self.last = last
            self.trained: list[int] = []

        def on_step(self, state, metrics, groups) -> None:
            self.trained.append(state.step)
            if state.step == self.last:
                signal.raise_signal(signal.SIGTERM)

    for case in cases:
        folder = runs / case
        if case == "quickstart":
            config = tandem.load_config(source / "recipes/quickstart.toml", {"run.dir": folder})
        else:
            if not project.exists():
                write_tiny_project(project)
            settings = TINY | SETTINGS[RESUMED.get(case, case)] | {"run.dir": folder}
            if "rollout.agent" in settings or "rollout.tools" in settings:
                settings["rewards.0.function"] = "episodes.py:count_of_a"
            with contextlib.chdir(project):
                config = tandem.load_config("config.toml", settings)
        steps = Steps(STOP_STEP if stop_midway and case in RESUMED else None)
        try:
            tandem.train(config, callbacks=[steps])
        except KeyboardInterrupt:
            if steps.trained[-1:] != [steps.last]:
                raise
        except Exception:
            traceback.print_exc()
            continue
        check_imports(source)
        seen = {"steps": steps.trained, "moved": steps.last is None and has_moved(config.model.name, folder)}
        folder.with_suffix(".json").write_text(json.dumps(seen))


def write_tiny_project(project: Path) -> None:
    from tests.support import tiny_model, tiny_tokenizer, write_project  # the commit's own: that side runs first

    partial = Path(tempfile.mkdtemp(dir=project.parent))
    write_project(partial)
    (partial / "episodes.py").write_text(EPISODES)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"\ndouble(a={number})\n" for number in range(3)])  # so that a random model makes calls
    tokenizer.save_pretrained(partial / "caller")
    tiny_model(vocab_size=len(tokenizer)).save_pretrained(partial / "caller")
    partial.rename(project)


def check_imports(source: Path) -> None:
    """An installed Tandem could take the place of either side's, and then every case would pass."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tandem" and not Path(module.__file__).is_relative_to(source / "src"):
            raise SystemExit(f"{name} was imported from {module.__file__}, and not from {source}.")


def has_moved(model: str, run: Path) -> bool:
    """Whether training changed any weight. Two runs that changed none would be equal too."""
    from transformers import AutoModelForCausalLM

    before, after = (AutoModelForCausalLM.from_pretrained(name, dtype="float32") for name in (model, run / "model"))
    return any(not old.equal(new) for old, new in zip(before.parameters(), after.parameters(), strict=True))


def run_side(source: Path, runs: Path, project: Path, cases: list[str], stop_midway: bool) -> None:
    """Calls `train_all` in a new process that imports from `source`, and passes that on to its servers and ranks."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(source / "src"), str(source)])}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    order = json.dumps([str(source), str(runs), str(project), cases, stop_midway])
    command = [sys.executable, "-P", __file__, "--side", order]
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)


def run_commit(commit: str, folder: Path, cases: list[str]) -> None:
    """Fills `folder` with the commit's source and runs, apart from those that it holds already."""
    source = folder / "source"
    if not source.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder))
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
        partial.rename(source)
    needed = dict.fromkeys([*cases, *(RESUMED[case] for case in cases if case in RESUMED)])
    if missing := [case for case in needed if not (folder / f"runs/{case}.json").exists()]:
        for case in missing:
            shutil.rmtree(folder / "runs" / case, ignore_errors=True)
        run_side(source, folder / "runs", folder / "project", missing, stop_midway=True)
    if failed := [case for case in needed if not (folder / f"runs/{case}.json").exists()]:
        raise SystemExit(f"{commit[:7]} itself failed in: {', '.join(failed)}.")


def verdict(case: str, old_runs: Path, new_runs: Path) -> str:
    sys.path.insert(0, str(ROOT))
    from tests.resume.compare import differences

    whole = RESUMED.get(case, case)
    if not (new_runs / f"{case}.json").exists():
        return "failed"
    old = json.loads((old_runs / f"{whole}.json").read_text())
    new = json.loads((new_runs / f"{case}.json").read_text())
    if not (old["moved"] and new["moved"]):
        return "training did not move the weights"
    if new["steps"] != old["steps"][STOP_STEP if case in RESUMED else 0 :]:
        return f"trained the wrong steps: {new['steps']}"
    if whole in ("agent", "tool"):
        shown = "episodes/fork_rate" if whole == "agent" else "tools/call_frequency"
        if not any(values_of(shown, new_runs / case)):
            return f"{shown} is 0 throughout"
    found = differences(old_runs / whole, new_runs / case)
    if case in RESUMED:  # it keeps the checkpoint of its stop instead of an earlier one
        found = [each for each in found if not each.startswith("checkpoints/") or f"{STEPS:06d}" in each]
    if case == "quickstart":  # 8a08b22 rewrote the starting model's files, and each side has its own copy of the recipe
        found = [each for each in found if Path(each.split()[0]).name not in NOT_OF_THE_TRAINING]
    weights = [each for each in found if ".safetensors" in each]
    return f"{len(found)} files: {'; '.join([*dict.fromkeys(weights + found)][:4])}" if found else "identical"


def values_of(metric: str, run: Path) -> list[float]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line[metric] for line in lines if metric in line]


def main() -> None:
    tiny_cases = [*SETTINGS, *RESUMED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="8a08b22", help="default: %(default)s, the last release")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the commit's runs here, and use them again")
    parser.add_argument("--cases", nargs="*", choices=tiny_cases, default=tiny_cases, help="default: all of them")
    parser.add_argument("--quickstart", action="store_true", help="also the quickstart, which takes minutes a side")
    parser.add_argument("--prepare", action="store_true", help="with --keep: train only the commit's side")
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        source, runs, project, cases, stop_midway = arguments.side
        train_all(Path(source), Path(runs), Path(project), cases, stop_midway)
        return

    cases = list(dict.fromkeys(arguments.cases + ["quickstart"] * arguments.quickstart))
    if not cases:
        parser.error("there is nothing to compare. Name some cases, or pass --quickstart.")
    lookup = ["git", "-C", ROOT, "rev-parse", "--verify", "--quiet", f"{arguments.commit}^{{commit}}"]
    if not (commit := subprocess.run(lookup, stdout=subprocess.PIPE, text=True).stdout.strip()):
        parser.error(f"this repository has no commit {arguments.commit}.")

    with tempfile.TemporaryDirectory() as scratch:
        old = (arguments.keep or Path(scratch)).resolve() / commit
        new_runs = Path(scratch) / "runs"
        run_commit(commit, old, cases)
        if arguments.prepare:
            return
        for case in RESUMED.keys() & cases:
            shutil.copytree(old / "runs" / case, new_runs / case)
        run_side(ROOT, new_runs, old / "project", cases, stop_midway=False)

        verdicts = {case: verdict(case, old / "runs", new_runs) for case in cases}
        print(f"| Case | The run folder, against {commit[:7]} |\n|---|---|")
        for case, result in verdicts.items():
            print(f"| {case} | {result} |")
        if verdicts.get("quickstart", "failed") != "failed":
            before, now = (values_of("eval/reward", runs / "quickstart")[-1] for runs in (old / "runs", new_runs))
            print(f"\nThe quickstart's held-out reward: {before:.3f} at {commit[:7]}, and {now:.3f} here.")
    sys.exit(set(verdicts.values()) != {"identical"})


if __name__ == "__main__":
    main()

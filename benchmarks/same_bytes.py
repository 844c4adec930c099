"""Checks that the working tree trains the same weights as a commit, byte for byte, and resumes that commit's runs.

Each side trains all its runs in one process of this interpreter. The exit status is 1 if any case differs or fails.
"""

import argparse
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
STOP_STEP = 3
TINY = {"run.steps": STEPS, "run.threads": 1}
KL = {"algorithm.beta": 0.1}
LORA = {"lora.rank": 4}
LAG = {"rollout.max_lag": 1, "generator.placement": "shared"}
UPDATES = {"algorithm.iterations": 2, "algorithm.updates_per_batch": 2}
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
}
# In these, the commit stops midway and the working tree goes on. The result must be that of the commit's whole run.
RESUMED = {f"{name}-resumed": name for name in ("plain", "lag", "lag-kl", "lag-2-lora-kl-updates", "resampling")}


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
            config = tandem.load_config(project / "config.toml", settings)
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
    from tests.support import write_project  # the commit's own, because that side runs first

    partial = Path(tempfile.mkdtemp(dir=project.parent))
    write_project(partial)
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


def weight_files(run: Path) -> dict[Path, bytes]:
    files = [*run.glob("model/*.safetensors"), *run.glob("adapter/*.safetensors")]
    return {file.relative_to(run): file.read_bytes() for file in files}


def verdict(case: str, old_runs: Path, new_runs: Path) -> str:
    whole = RESUMED.get(case, case)
    if not (new_runs / f"{case}.json").exists():
        return "failed"
    old = json.loads((old_runs / f"{whole}.json").read_text())
    new = json.loads((new_runs / f"{case}.json").read_text())
    if not (old["moved"] and new["moved"]):
        return "training did not move the weights"
    if new["steps"] != old["steps"][STOP_STEP if case in RESUMED else 0 :]:
        return f"trained the wrong steps: {new['steps']}"
    return "identical" if weight_files(old_runs / whole) == weight_files(new_runs / case) else "different"


def held_out(run: Path) -> float:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line["eval/reward"] for line in lines if "eval/reward" in line][-1]


def main() -> None:
    tiny_cases = [*SETTINGS, *RESUMED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="0a958cc", help="default: %(default)s, the first release")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the commit's runs here, and use them again")
    parser.add_argument("--cases", nargs="*", choices=tiny_cases, default=tiny_cases, help="default: all of them")
    parser.add_argument("--quickstart", action="store_true", help="also the quickstart, which takes minutes a side")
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
        for case in RESUMED.keys() & cases:
            shutil.copytree(old / "runs" / case, new_runs / case)
        run_side(ROOT, new_runs, old / "project", cases, stop_midway=False)

        verdicts = {case: verdict(case, old / "runs", new_runs) for case in cases}
        print(f"| Case | Weights, against {commit[:7]} |\n|---|---|")
        for case, result in verdicts.items():
            print(f"| {case} | {result} |")
        if verdicts.get("quickstart") in ("identical", "different"):
            before, now = (held_out(runs / "quickstart") for runs in (old / "runs", new_runs))
            print(f"\nThe quickstart's held-out reward: {before:.3f} at {commit[:7]}, and {now:.3f} here.")
    sys.exit(set(verdicts.values()) != {"identical"})


if __name__ == "__main__":
    main()

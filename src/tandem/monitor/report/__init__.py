"""One HTML page with the curves and the samples of one run or of several."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from tandem.monitor.report.blocks import Blocks
from tandem.monitor.report.contents import add_metrics, add_samples
from tandem.monitor.report.differences import accepted_changes, compared_settings, read_record
from tandem.system.storage import replace_file

SAMPLES_BUDGET = 20_000_000  # bytes of the page, shared by its runs
EVALS_SHARE = 0.5  # the most of that which held-out answers take
SCRIPTS = ("common", "runs", "chart", "curves", "tables", "groups", "browser", "address", "main")


def write_report(run_dirs: Sequence[Path], target: Path, steps: range | None = None) -> None:
    """Write the page, atomically. With `steps` it has the samples of just those steps, whatever their size."""
    blocks = Blocks(earlier_page=target)
    runs = []
    folders = [folder.resolve() for folder in run_dirs]
    budget = SAMPLES_BUDGET // len(folders)
    for folder, name, settings in zip(folders, _names(folders), compared_settings(folders), strict=True):
        evals = add_samples(blocks, folder / "evals", int(budget * EVALS_SHARE), steps)
        left = budget - sum(map(blocks.size, filter(None, evals.values())))
        runs.append(
            {
                "name": name,
                "folder": str(folder),
                "settings": settings,
                "changes": accepted_changes(folder),
                "fork": read_record(folder).get("forked_from"),
                "metrics": add_metrics(blocks, folder),
                "samples": add_samples(blocks, folder / "rollouts", left, steps),
                "evals": evals,
            }
        )
    # With no "<" in it, nothing in the data can end its element.
    index = json.dumps(runs, separators=(",", ":")).replace("<", "\\u003c")
    parts = [
        _asset("page.html"),
        f"<style>\n{_asset('page.css')}</style>\n",
        f'<script type="application/json" id="index">{index}</script>\n',
        blocks.element(),
        "<script>\n",
        *(_asset(f"{name}.js") for name in SCRIPTS),
        "</script>\n",
    ]
    replace_file(target, parts)


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    for depth in range(1, max(len(folder.parts) for folder in folders)):
        names = ["/".join(folder.parts[-depth:]) for folder in folders]
        if len(set(names)) == len(names):
            return names
    return list(map(str, folders))


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")

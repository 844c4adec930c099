"""The CPU time and the memory that start-up takes for a million prompts: GSM8K's questions, repeated. Needs Linux."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from time import process_time

import pyarrow
import pyarrow.parquet
from harness import MODEL, in_fresh_process, machine, read_rows, resident_bytes

PROMPT_LIMIT = 1024


def write_files(data: Path, count: int, folder: Path) -> dict[str, Path]:
    questions = [row["question"] for row in read_rows(data / "train.jsonl" if data.is_dir() else data)]
    rows = [{"prompt": question} for question in itertools.islice(itertools.cycle(questions), count)]
    lines, array, parquet = folder / "chats.jsonl", folder / "texts.json", folder / "texts.parquet"
    lines.write_text("\n".join(json.dumps({"prompt": [{"role": "user", "content": row["prompt"]}]}) for row in rows))
    array.write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet)
    return {"JSON Lines, chat": lines, "JSON array, text": array, "Parquet, text": parquet}


def measure(file: Path) -> str:
    from tandem.config.data import DataConfig
    from tandem.config.model import ModelConfig
    from tandem.data import Encoder, Prompts, open_rows
    from tandem.model.loading import load_tokenizer
    from tandem.system.digest import digest

    config, tokenizer = DataConfig(), load_tokenizer(ModelConfig(name=MODEL))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, started = resident_bytes("VmRSS"), process_time()
    rows = open_rows(file, config, "train")
    Prompts(rows, Encoder(tokenizer, config), config, PROMPT_LIMIT)
    opened = process_time()
    digest(rows.blocks())
    peak = resident_bytes("VmHWM") - before
    return f"{opened - started:.0f} s | {process_time() - opened:.0f} s | {peak / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or the folder that holds it")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print(f"{machine()}\n\n| File | Start-up | Reading them again | Peak memory |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, file in write_files(arguments.data, arguments.rows, Path(folder)).items():
            print(f"| {name} | {in_fresh_process(measure, file)} |", flush=True)


if __name__ == "__main__":
    main()

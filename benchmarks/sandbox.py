"""Programs a second in the sandbox and as plain subprocesses, on HumanEval's published solutions. Needs human-eval."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from time import perf_counter

from harness import machine
from human_eval.data import read_problems

from tandem.rewards import python_tests
from tandem.system.sandbox import CORES, run_python


def whole(problem: dict[str, str]) -> str:
    return f"{problem['prompt']}{problem['canonical_solution']}\n{problem['test']}\ncheck({problem['entry_point']})"


def plain(problems: list[dict[str, str]]) -> int:
    with ThreadPoolExecutor(CORES) as threads:
        ended = threads.map(lambda problem: subprocess.run([sys.executable, "-c", whole(problem)]), problems)
        return sum(process.returncode == 0 for process in ended)


def in_one_sandbox(problems: list[dict[str, str]]) -> int:
    with ThreadPoolExecutor(CORES) as threads:
        return sum(result.exit_code == 0 for result in threads.map(run_python, map(whole, problems)))


def with_tests_apart(problems: list[dict[str, str]]) -> int:
    columns = {name: [problem[name] for problem in problems] for name in problems[0]}
    return python_tests(columns["canonical_solution"], column="test", **columns).count(1)


def cpu_seconds() -> float:
    return sum(usage.ru_utime + usage.ru_stime for usage in map(getrusage, (RUSAGE_SELF, RUSAGE_CHILDREN)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=164)
    problems = list(read_problems().values())[: parser.parse_args().problems]
    print(machine())
    print("| Way | Passed | Programs a second | CPU ms for each |\n|---|--:|--:|--:|")
    for name, way in {"subprocess": plain, "run_python": in_one_sandbox, "python_tests": with_tests_apart}.items():
        started, computed = perf_counter(), cpu_seconds()
        passed = way(problems)
        rate = len(problems) / (perf_counter() - started)
        cost = 1000 * (cpu_seconds() - computed) / len(problems)
        print(f"| {name} | {passed} of {len(problems)} | {rate:.1f} | {cost:.0f} |")


if __name__ == "__main__":
    main()

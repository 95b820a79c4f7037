"""Merge the results in a folder of `bench.on_gpu`, perhaps from another machine, into bench/results."""

import argparse
from pathlib import Path

from bench.on_gpu import results
from bench.on_gpu.journal import Journal


def merge_folder(folder: Path) -> str:
    """Returns a line for the user. Raises ValueError if the folder has nothing for bench/results."""
    journal = Journal(folder)
    if not journal.results_name:
        raise ValueError(f"{folder} is not from a run of the built-in rows on a real GPU")
    if not (path := folder / journal.results_name).exists():
        raise ValueError(f"{folder} has no results yet")
    return f"Updated {results.merge(path)}. `python -m bench.publish` puts its figures in the docs."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.on_gpu.merge", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        print(merge_folder(parser.parse_args().folder))
    except (ValueError, KeyError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

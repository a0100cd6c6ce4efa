"""Runs many plant scenarios: `python -m tests.plant COUNT [FIRST_SEED]`."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.plant.oracle import run_in_temporary_directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    piece_counts, violation_count = Counter(), 0
    with ProcessPoolExecutor(options.workers) as pool:
        for result in pool.map(run_in_temporary_directory, seeds):
            piece_counts += result.piece_counts
            violation_count += len(result.violations)
            for violation in result.violations:
                print(violation, flush=True)
    print(f"{options.count} scenarios, pieces {dict(piece_counts)}, {violation_count} violations")
    return bool(violation_count)


if __name__ == "__main__":
    sys.exit(main())

"""Wall time and peak memory of every command and API call, at a typical size and ten times that.

Each case runs in a new process, so start-up is included. Arguments select the cases whose names
contain any of them.
"""

import re
import subprocess
import sys
from itertools import count

from tests.benchmarks.common import create_temporary_directory
from tests.benchmarks.inputs import BenchmarkInputs
from tests.helpers import MILLSCAN_COMMAND

INLINE_OPTIONS, RAY_OPTIONS = ("--engine", "inline"), ("--engine", "ray")
# Run in a minimal intermediate process, because a child inherits its parent's peak RSS.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def generate_cases(inputs, allocate_path):
    """Yield each case's name, typical size (or None), and function from a size to a command.

    `allocate_path` returns an unused output path on each call.
    """

    def build_cli_command(*arguments):
        return [*MILLSCAN_COMMAND, *arguments]

    def build_run_command(source, *options):
        return build_cli_command("run", source, "--out", allocate_path(), *options)

    def build_api_command(code, *paths):
        """Return a command that runs `code`, with `paths` in `input_path` and `other_paths`."""
        return [
            sys.executable,
            "-c",
            "import millscan, pathlib, sys; "
            f"input_path, *other_paths = map(pathlib.Path, sys.argv[1:]); {code}",
            *paths,
        ]

    def prepare_resume_command(size):
        """Complete a run of `size` small images, and return the command that resumes it."""
        subprocess.run(
            list(
                map(
                    str,
                    command := build_run_command(inputs.write_small_images(size), *INLINE_OPTIONS),
                )
            ),
            check=True,
            capture_output=True,
        )
        return command

    yield "--help", None, lambda _: build_cli_command("--help")
    for recipe in ("default", "ingot", "strip"):
        yield (
            f"one image, inline, {recipe}",
            None,
            lambda _, recipe=recipe: build_run_command(
                inputs.write_frames("bmp", 1), *INLINE_OPTIONS, "--recipe", recipe
            ),
        )
    yield (
        "one image, Ray",
        None,
        lambda _: build_run_command(inputs.write_frames("bmp", 1), *RAY_OPTIONS),
    )
    for name, options in (("the default engine", ()), ("Ray", RAY_OPTIONS)):
        yield (
            f"frames on {name}",
            200,
            lambda size, options=options: build_run_command(
                inputs.write_frames("bmp", size), "--recipe", "ingot", *options
            ),
        )
    for recipe, typical_size in (("default", 40), ("paper", 40), ("ingot", 40), ("strip", 4)):
        yield (
            f"frames, {recipe}",
            typical_size,
            lambda size, recipe=recipe: build_run_command(
                inputs.write_frames("bmp", size), *INLINE_OPTIONS, "--recipe", recipe
            ),
        )
    ingot_options = (*INLINE_OPTIONS, "--recipe", "ingot")
    for extension in ("png", "jpg", "tif"):
        yield (
            f"frames as {extension}",
            10,
            lambda size, extension=extension: build_run_command(
                inputs.write_frames(extension, size), *ingot_options
            ),
        )
    yield (
        "frames as pages of a TIFF",
        10,
        lambda size: build_run_command(inputs.write_multipage_tiff(size), *ingot_options),
    )
    yield (
        "frames as a video",
        10,
        lambda size: build_run_command(inputs.write_video(size), *ingot_options),
    )
    yield (
        "frames, drawn",
        10,
        lambda size: build_run_command(inputs.write_frames("bmp", size), *ingot_options, "--draw"),
    )
    yield (
        "frames 16k wide, 16 bits",
        5,
        lambda size: build_run_command(inputs.write_wide_frames(size), *ingot_options),
    )
    yield (
        "marks in each of 10 crowded frames",
        100,
        lambda size: build_run_command(
            inputs.write_crowded_frames(size), *INLINE_OPTIONS, "--continuous"
        ),
    )
    yield (
        "small files, inline",
        600,
        lambda size: build_run_command(inputs.write_small_images(size), *INLINE_OPTIONS),
    )
    yield (
        "small files, Ray",
        600,
        lambda size: build_run_command(inputs.write_small_images(size), *RAY_OPTIONS),
    )
    yield "small files, resumed when done", 600, prepare_resume_command
    yield (
        "small files, appended with none new",
        600,
        lambda size: [*prepare_resume_command(size), "--append"],
    )
    yield (
        "files in a tree, for its last 1,000",
        100_000,
        lambda size: build_run_command(
            inputs.write_directory_tree(size),
            *INLINE_OPTIONS,
            "--continuous",
            "--piece",
            f"coil-{size // 1000 - 1}",
        ),
    )
    yield (
        "simulate, ingots",
        1,
        lambda size: build_cli_command("simulate", "--out", allocate_path(), "--ingots", size),
    )
    yield (
        "calibrate, --no-learn, frames",
        10,
        lambda size: build_cli_command(
            "calibrate", inputs.write_frames("bmp", size), "--out", allocate_path(), "--no-learn"
        ),
    )
    yield (
        "classify, images",
        600,
        lambda size: build_cli_command(
            "classify", inputs.write_small_images(size), "--model", "ingot"
        ),
    )
    yield (
        "evaluate, images",
        100,
        lambda size: build_cli_command("evaluate", inputs.write_labeled_dataset(size)),
    )
    yield (
        "train, images and steps",
        20,
        lambda size: build_cli_command(
            "train", inputs.write_labeled_dataset(size), "--steps", size, "--out", allocate_path()
        ),
    )
    yield (
        "train a detector, images and steps",
        20,
        lambda size: build_cli_command(
            "train",
            inputs.write_labeled_dataset(size),
            "--task",
            "detect",
            "--steps",
            size,
            "--out",
            allocate_path(),
        ),
    )
    yield (
        "export to SQLite, defects",
        10_000,
        lambda size: build_cli_command(
            "export", inputs.create_results(size), "--to", f"sqlite:///{allocate_path()}"
        ),
    )
    yield (
        "check, frames",
        10,
        lambda size: build_cli_command(
            "check", inputs.write_frames("bmp", size), "--out", allocate_path()
        ),
    )
    yield (
        "report, defects",
        10_000,
        lambda size: build_cli_command(
            "report", inputs.create_results(size), "--out", allocate_path()
        ),
    )
    yield (
        "export, defects",
        10_000,
        lambda size: build_cli_command(
            "export", inputs.create_results(size), "--out", allocate_path()
        ),
    )
    yield (
        "export as COCO, defects",
        10_000,
        lambda size: build_cli_command(
            "export", inputs.create_reviewed_results(size), "--coco", "--out", allocate_path()
        ),
    )
    yield (
        "regrade, defects",
        10_000,
        lambda size: build_cli_command(
            "regrade",
            inputs.create_results(size),
            "--recipe",
            inputs.write_grading_recipe(),
            "--out",
            allocate_path(),
        ),
    )
    yield (
        "compare, defects",
        10_000,
        lambda size: build_cli_command(
            "compare",
            inputs.create_results(size),
            inputs.create_results(size, 1),
            "--out",
            allocate_path(),
        ),
    )
    yield (
        "API inspect, small files",
        300,
        lambda size: build_api_command(
            "inspector = millscan.Inspector(); "
            "[inspector.inspect(path) for path in input_path.iterdir()]",
            inputs.write_small_images(size),
        ),
    )
    yield (
        "API classify, images",
        600,
        lambda size: build_api_command(
            "millscan.Classifier('ingot').classify(input_path.iterdir())",
            inputs.write_small_images(size),
        ),
    )
    yield (
        "API run, frames",
        40,
        lambda size: build_api_command(
            "millscan.run(input_path, other_paths[0], recipe='ingot', engine='inline')",
            inputs.write_frames("bmp", size),
            allocate_path(),
        ),
    )
    yield (
        "API compare, defects",
        10_000,
        lambda size: build_api_command(
            "millscan.compare(input_path, other_paths[0])",
            inputs.create_results(size),
            inputs.create_results(size, 1),
        ),
    )


def measure_command(command):
    """Run `command`, and return its wall time in seconds, its peak RSS in MB, and a rate text.

    The RSS is that of the largest process. The text has the frame rate that `millscan run` reports,
    which excludes start-up, or is empty.
    """
    process = subprocess.run(
        [sys.executable, "-S", "-c", _MEASUREMENT_SCRIPT, *map(str, command)],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    elapsed_s, peak_rss_kb = map(float, process.stdout.split()[-2:])
    rate_match = re.search(r"([\d,.]+) a second$", process.stdout, re.MULTILINE)
    return elapsed_s, peak_rss_kb / 1024, f", {rate_match[1]} frames/s" if rate_match else ""


if __name__ == "__main__":
    with create_temporary_directory() as work_directory:
        output_paths = (work_directory / f"out-{i}" for i in count())
        for name, typical_size, build_command in generate_cases(
            BenchmarkInputs(work_directory), lambda: next(output_paths)
        ):
            if not sys.argv[1:] or any(keyword in name for keyword in sys.argv[1:]):
                sizes = [typical_size, 10 * typical_size] if typical_size else [1]
                results = [measure_command(build_command(size)) for size in sizes]
                cells = [
                    f"{size:,}: {elapsed_s:.2f} s, {peak_rss_mb:.0f} MB{rate_text}"
                    for size, (elapsed_s, peak_rss_mb, rate_text) in zip(
                        sizes, results, strict=True
                    )
                ]
                print(name, *cells, f"{results[-1][0] / results[0][0]:.1f}x", sep=" | ", flush=True)

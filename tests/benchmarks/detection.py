"""Recall and precision of each recipe, on simulated ingots and real datasets' test splits."""

import argparse
import shutil

import cv2
import numpy as np

import millscan
from millscan.config.recipe import Recipe
from millscan.core.boxes import match_boxes
from millscan.datasets.load import load_dataset
from millscan.finders.ensemble import find_candidates
from millscan.images.scale import shrink_image
from millscan.learn.training.evaluate import evaluate_on_dataset
from millscan.simulation.archive import write_simulated_archive
from millscan.simulation.line import SimulationSettings
from tests.benchmarks.common import (
    HELD_OUT_SEED,
    create_temporary_directory,
    get_data_directory,
    simulate_benchmark_frames,
)


def print_metrics(title, metrics):
    """Print the candidates' recall and precision from a result of `evaluate_on_dataset`."""
    candidate_metrics = metrics["candidates"]
    located_count = candidate_metrics["recall"] * candidate_metrics["count"]
    precision_without_harmless = located_count / (
        candidate_metrics["found"] - candidate_metrics["on_harmless_marks"]
    )
    f1_text = f", macro F1 {metrics['macro_f1']:.1%}" if "macro_f1" in metrics else ""
    print(
        f"{title}: recall {candidate_metrics['recall']:.1%} of {candidate_metrics['count']}, "
        f"with {candidate_metrics['found']} candidates, "
        f"precision {candidate_metrics['precision']:.1%} "
        f"({precision_without_harmless:.1%} without those on harmless marks){f1_text}",
        flush=True,
    )


def evaluate_simulated_ingots():
    """Evaluate the methods and recipes on 270 simulated frames, `ingot` at three gains."""
    with create_temporary_directory() as work_directory:
        write_simulated_archive(
            work_directory / "in",
            SimulationSettings(seed=HELD_OUT_SEED + 2, ingots=90, frames=3, marks=4),
        )
        dataset = load_dataset(work_directory / "in")
        print_metrics("MGRTS", evaluate_on_dataset(dataset, Recipe(extract={"dog": False})))
        print_metrics("DoG", evaluate_on_dataset(dataset, Recipe(extract={"mgrts": False})))
        for recipe_name in ("paper", "default"):
            print_metrics(recipe_name, evaluate_on_dataset(dataset, recipe_name))
        for gain in (1, 0.6, 1.4):
            candidate_recipe = millscan.load_recipe("ingot").to_candidate_recipe()
            print_metrics(
                f"ingot's search at brightness {gain}",
                evaluate_on_dataset(dataset, candidate_recipe, brightness_gain=gain),
            )
            metrics = evaluate_on_dataset(dataset, "ingot", brightness_gain=gain)
            print_metrics("  with its classifier", metrics)
            print(
                {
                    key: metrics[key]
                    for key in ("any_class", "accuracy", "false_alarms_per_clean_frame")
                }
            )


def evaluate_real_datasets():
    """Evaluate the recipes on each real dataset's test split, or on all of an unsplit one."""
    fabric_directory = get_data_directory() / "fabric"
    with create_temporary_directory() as work_directory:
        for subdirectory in ("bad", "masks"):  # without the good frames that calibration uses
            shutil.copytree(
                fabric_directory / subdirectory,
                work_directory / "fabric" / subdirectory.replace("bad", "images"),
            )
            shutil.copytree(
                fabric_directory.with_name("severstal-masked") / subdirectory,
                work_directory / "severstal" / subdirectory.replace("bad", "images"),
            )
        dataset_directories = [
            get_data_directory() / name
            for name in ("neu", "magnetic-tile", "aluminium-sheet", "gc10")
        ]
        for directory in (
            *dataset_directories,
            work_directory / "severstal",
            work_directory / "fabric",
        ):
            split_path = directory / "split.csv"
            dataset = load_dataset(directory, split_path if split_path.exists() else None)
            for recipe_name in ("paper", "default"):
                print_metrics(
                    f"{directory.name}, {recipe_name}", evaluate_on_dataset(dataset, recipe_name)
                )
            print_metrics(f"{directory.name}, search only", evaluate_on_dataset(dataset, Recipe()))
            print_metrics(
                f"{directory.name}, network only", evaluate_on_dataset(dataset, model="surface")
            )


def evaluate_faint_pit_clusters():
    """Print the recall of `ingot`'s search for clusters of faint pits on simulated ingots.

    A cluster has 8 to 24 pits, which are 4 pixels wide and 15 to 35% darker than the metal.
    """
    rng, recipe, is_located = (
        np.random.default_rng(HELD_OUT_SEED),
        millscan.load_recipe("ingot"),
        [],
    )
    for frame in simulate_benchmark_frames(300, frames=3, marks=0, width=2048)[1::3]:
        radius, alpha_mask = rng.integers(25, 60), np.zeros(frame.image.shape, np.uint8)
        centers = rng.uniform(-radius, radius, (rng.integers(8, 25), 2)) + rng.uniform(
            (700, 200), (1300, 800)
        )
        for center in centers:
            cv2.circle(alpha_mask, (16 * center).astype(int).tolist(), 24, 255, -1, cv2.LINE_AA, 4)
        attenuation = rng.uniform(0.15, 0.35) * cv2.GaussianBlur(alpha_mask / 255, (0, 0), 0.7)
        candidate_boxes = (
            find_candidates(
                shrink_image(np.uint8(frame.image * (1 - attenuation) + 0.5), 2), recipe
            ).xyxy
            * 2
        )
        true_boxes = np.int32([[*centers.min(axis=0) - 2, *centers.max(axis=0) + 3]])
        is_located.append(bool(match_boxes(candidate_boxes, true_boxes, 0.3)))
    print(f"Faint clusters: {sum(is_located)} of {len(is_located)} located")


if __name__ == "__main__":
    benchmarks = {
        "simulated": evaluate_simulated_ingots,
        "pits": evaluate_faint_pit_clusters,
        "real": evaluate_real_datasets,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(benchmarks))
    for benchmark_name in parser.parse_args().parts:
        benchmarks[benchmark_name]()

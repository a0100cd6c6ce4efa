"""anomalib's PatchCore on the frames of `day_one`, or its latency against the `--cost` recipes.

It needs anomalib and PyTorch, which are best installed in a separate environment.
"""

import argparse
import time

import cv2
import numpy as np
import torch
from anomalib.models.image.patchcore.torch_model import PatchcoreModel

import millscan
from millscan.images.reader import read_image
from millscan.images.scale import shrink_image
from tests.benchmarks.good_frames import DATASET_LOADERS, is_defect_located, read_binary_mask

MEMORY_BANK_SIZE, MAX_PATCH_COUNT, FALSE_POSITIVE_RATE = 3000, 120_000, 0.1
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
    ..., None, None
]


def to_input_tensor(image, shrink):
    """Return `image`, downsampled by `shrink`, as a (1, 3, H, W) tensor normalized for ImageNet."""
    return (
        torch.from_numpy(shrink_image(image, shrink))[None, None] / 255 - IMAGENET_MEAN
    ) / IMAGENET_STD


def fit_patchcore(paths, shrink):
    """Return a ResNet-18 PatchCore with a coreset of the patches of the good frames at `paths`."""
    model = PatchcoreModel(["layer2", "layer3"], "resnet18").train()
    model.feature_extractor.eval()
    for path in paths:
        embeddings = model(to_input_tensor(read_image(path), shrink))
        selected_indices = torch.randperm(len(embeddings))[: MAX_PATCH_COUNT // len(paths)]
        model.embedding_store[-1] = embeddings[selected_indices]
    model.subsample_embedding(MEMORY_BANK_SIZE / sum(map(len, model.embedding_store)))
    return model.eval()


def evaluate_patchcore(dataset_name):
    """Print PatchCore's recall on one dataset, at millscan's working scale.

    The threshold is set on the good test frames, which favors PatchCore.
    """
    dataset, shrink = DATASET_LOADERS[dataset_name](), 1 if dataset_name == "tile" else 2
    model = fit_patchcore(dataset.calibration_paths, shrink)

    def compute_anomaly_map(path):
        return model(to_input_tensor(read_image(path), shrink)).anomaly_map[0, 0].numpy()

    threshold, is_located = (
        np.quantile(
            [compute_anomaly_map(path).max() for path in dataset.good_paths],
            1 - FALSE_POSITIVE_RATE,
        ),
        [],
    )
    for path, (mask_path, _) in dataset.defective_frames.items():
        components = (
            cv2.connectedComponentsWithStats(np.uint8(compute_anomaly_map(path) > threshold))[2][1:]
            * shrink
        )
        is_located.append(
            is_defect_located(
                [(x, y, x + width, y + height) for x, y, width, height, _ in components],
                read_binary_mask(mask_path),
            )
        )
    print(
        f"{dataset_name}: {np.mean(is_located):.0%} located, "
        f"with {FALSE_POSITIVE_RATE:.0%} of the good frames flagged",
        flush=True,
    )


def compare_latency(recipes):
    """Print the median time per frame of PatchCore and of each of `recipes`.

    They run interleaved on one core, on 4096 x 1024 frames tiled from good Severstal images.
    """
    tiles = [read_image(path) for path in DATASET_LOADERS["severstal"]().good_paths]
    frames = [np.block([tiles[i + j : i + j + 3] for j in range(4)])[:, :4096] for i in range(7)]
    model = PatchcoreModel(["layer2", "layer3"], "resnet18").eval()
    model.memory_bank = torch.rand(MEMORY_BANK_SIZE, 384)
    inference_functions = {"PatchCore": lambda image: model(to_input_tensor(image, 2))}
    inference_functions |= {
        recipe: millscan.Inspector(recipe, threads=1).inspect for recipe in recipes
    }
    latencies_by_name = {name: [] for name in inference_functions}
    for image in frames:
        for name, run_inference in inference_functions.items():
            start_time = time.perf_counter()
            run_inference(np.ascontiguousarray(image))
            latencies_by_name[name].append(time.perf_counter() - start_time)
    for name, latencies_s in latencies_by_name.items():
        ratio = np.median(latencies_s) / np.median(latencies_by_name["PatchCore"])
        print(f"{name}: {1000 * np.median(latencies_s):.0f} ms, {ratio:.3f} of PatchCore's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost", nargs="+", metavar="RECIPE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    cv2.setNumThreads(1)
    if arguments.cost:
        compare_latency(arguments.cost)
    else:
        for surface_name in DATASET_LOADERS:
            evaluate_patchcore(surface_name)

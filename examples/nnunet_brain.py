"""Take the demo's MRI through unmodified nnU-Net v2: plan, then train and predict under `voxkern run`.

Stock nnU-Net then predicts from the same checkpoint, as does `nnunet_labels.py`, and the labels are compared.
All predict with mirroring. It needs nnunetv2 and voxkern[demo], which `make demo-nnunet` installs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch import Tensor

from examples.segment_brain import HELD_OUT, TISSUES, dice, load_brain

DATASET = "Dataset001_Brain"
UNDER_VOXKERN = sys.executable, "-m", "voxkern", "run", "--"
SCAN_SPACING = 2.0  # mm
TRAINING_SPACING = 4.0  # This is coarse enough for a CPU, and makes nnU-Net resample its logits.


def save_volume(volume: Tensor, path: Path) -> None:
    """NIfTI has the axial axis last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(volume.numpy().T, np.diag([SCAN_SPACING] * 3 + [1])).to_filename(path)


def load_volume(path: Path) -> Tensor:
    return torch.from_numpy(nibabel.Nifti1Image.from_filename(path).get_fdata().T)


def write_dataset(t1: Tensor, labels: Tensor, folder: Path) -> None:
    """The slices on each side of the held-out slab are a training case. The whole scan is the test case."""
    cases = {"lower": slice(HELD_OUT.start), "upper": slice(HELD_OUT.stop, None)}
    for name, slab in cases.items():
        save_volume(t1[slab], folder / f"imagesTr/{name}_0000.nii.gz")
        save_volume(labels[slab].byte(), folder / f"labelsTr/{name}.nii.gz")
    save_volume(t1, folder / "imagesTs/brain_0000.nii.gz")
    description = {
        "channel_names": {"0": "T1"},
        "labels": {tissue: label for label, tissue in enumerate(TISSUES)},
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIO",
    }
    (folder / "dataset.json").write_text(json.dumps(description))


def run(*command: object) -> None:
    words = list(map(str, command))
    print("\n$", *words, flush=True)
    if status := subprocess.run(words).returncode:
        sys.exit(f"That command failed with status {status}.")


def predict(launcher: tuple[str, ...], scans: Path, output: Path, device: str) -> Tensor:
    model = "-d", DATASET, "-c", "3d_fullres", "-f", "all"
    options = "-device", device, "-npp", 1, "-nps", 1, "--disable_progress_bar"
    run(*launcher, "nnUNetv2_predict", "-i", scans, "-o", output, *model, *options)
    return load_volume(output / "brain.nii.gz")


def predict_without_export(model: Path, scans: Path, output: Path) -> Tensor:
    arguments = model, scans / "brain_0000.nii.gz", "--output", output, "--fold", "all"
    run(sys.executable, "-m", "examples.nnunet_labels", *arguments)
    return load_volume(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80, help="training steps (default: %(default)s)")
    parser.add_argument("--folder", type=Path, default=Path("build/nnunet"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, but got {arguments.steps}")
    # nnU-Net's commands are beside this Python even if its environment is not activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not shutil.which("nnUNetv2_predict"):
        parser.error("nnU-Net is not installed: run `make demo-nnunet`, or `pip install nnunetv2`")

    folder, device = arguments.folder.resolve(), "cuda" if torch.cuda.is_available() else "cpu"
    os.environ.update({f"nnUNet_{part}": str(folder / part) for part in ("raw", "preprocessed", "results")})
    os.environ.pop("nnUNet_compile", None)  # `voxkern run` sets it, and the stock prediction stays eager.
    t1, labels = load_brain()
    write_dataset(t1, labels, folder / "raw" / DATASET)

    plan = "-d", 1, "-c", "3d_fullres", "-overwrite_target_spacing", *[TRAINING_SPACING] * 3
    run("nnUNetv2_plan_and_preprocess", *plan, "--clean", "-npfp", 1, "-np", 1)
    training = folder / "preprocessed" / DATASET, arguments.steps, device
    run(*UNDER_VOXKERN, sys.executable, "-m", "examples.nnunet_trainer", *training)
    scans = folder / "raw" / DATASET / "imagesTs"
    ours = predict(UNDER_VOXKERN, scans, folder / "voxkern", device)
    stock = predict((), scans, folder / "stock", device)
    model = folder / "results" / DATASET / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    direct = predict_without_export(model, scans, folder / "direct.nii.gz")

    scores = (f"{TISSUES[tissue]} {dice(ours[HELD_OUT], labels[HELD_OUT], tissue):.3f}" for tissue in (1, 2))
    print(f"\nDice on the held-out slices: {', '.join(scores)}")
    for way, found in ("Under voxkern run", ours), ("With interpolate_argmax", direct):
        print(f"{way}, {int((found != stock).sum())} of {stock.numel()} labels differ from stock nnU-Net's.")


if __name__ == "__main__":
    main()

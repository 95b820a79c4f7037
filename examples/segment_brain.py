"""Train a small 3D U-Net through voxkern's back end, to find grey and white matter in a brain MRI.

The volume and its tissue maps are the ICBM152 2009a template (Fonov et al., McConnell Brain Imaging
Centre, Montreal Neurological Institute), as nilearn ships it. Nothing is downloaded.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from nilearn import datasets
from rich.progress import track
from torch import Tensor

import voxkern

TISSUES = ("background", "grey matter", "white matter")
HELD_OUT = slice(44, 56)  # axial slices: the template is left-right symmetric, so a sagittal slab has a twin
PATCH = 24
BATCH = 4
TIMED_ROUNDS = 7


class UNet(torch.nn.Module):
    def __init__(
        self, conv: type[torch.nn.Conv3d] = voxkern.nn.Conv3d, interpolate: Any = F.interpolate
    ) -> None:
        super().__init__()
        self.interpolate = interpolate
        self.stem = conv(1, 16, 3, padding=1)
        self.down = conv(16, 16, 3, stride=2, padding=1)
        self.bottom = conv(16, 16, 3, padding=1)
        self.merge = conv(32, 16, 3, padding=1)
        self.head = conv(16, len(TISSUES), 1)

    def forward(self, volume: Tensor) -> Tensor:
        fine = self.stem(volume).relu()
        coarse = self.bottom(self.down(fine).relu()).relu()
        both = torch.cat([fine, self.interpolate(coarse, fine.shape[2:])], dim=1)
        logits: Tensor = self.head(self.merge(both).relu())
        return logits


def load_brain() -> tuple[Tensor, Tensor]:
    """The T1 volume and the likeliest tissue of each voxel, at 2 mm, with axial slices first."""
    images = (
        datasets.load_mni152_template(),
        datasets.load_mni152_gm_template(),
        datasets.load_mni152_wm_template(),
    )
    stacked = torch.stack([torch.from_numpy(image.get_fdata(dtype="float32")) for image in images])
    t1, grey, white = F.avg_pool3d(stacked, 2).permute(0, 3, 2, 1)
    brain = t1[t1 > 0]
    return (t1 - brain.mean()) / brain.std(), torch.stack([1 - grey - white, grey, white]).argmax(0)


def training_patches(t1: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A batch of random cubes, none of which touches the held-out slab."""
    boxes: list[tuple[slice, ...]] = []
    while len(boxes) < BATCH:
        corner = [int(torch.randint(size - PATCH + 1, ())) for size in t1.shape]
        if corner[0] + PATCH <= HELD_OUT.start or corner[0] >= HELD_OUT.stop:
            boxes.append(tuple(slice(start, start + PATCH) for start in corner))
    return torch.stack([t1[box] for box in boxes])[:, None], torch.stack([labels[box] for box in boxes])


def train(model: torch.nn.Module, t1: Tensor, labels: Tensor, steps: int) -> None:
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for step in track(range(1, steps + 1), "Training"):
        patches, targets = training_patches(t1, labels)
        loss = F.cross_entropy(model(patches), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 25 == 0:
            print(f"  step {step:4}: loss {loss.item():.3f}", flush=True)


def step_seconds(model: torch.nn.Module, patches: Tensor, targets: Tensor) -> float:
    """Forward and backward."""
    model.zero_grad()
    start = time.perf_counter()
    F.cross_entropy(model(patches), targets).backward()
    torch.get_device_module(patches.device).synchronize()
    return time.perf_counter() - start


def accelerated(model: UNet, patches: Tensor, targets: Tensor) -> tuple[str, torch.nn.Module]:
    """A title, and a module that trains the model's weights."""
    print("Compiling, which later runs take from torch's cache...", flush=True)
    compiled: Any = torch.compile(model, backend="voxkern")
    try:
        step_seconds(compiled, patches, targets)
    except RuntimeError as error:  # on a CPU, Inductor needs a C++ compiler
        print(f"Using voxkern's layers instead, since torch.compile failed: {str(error).splitlines()[0]}")
        twin = UNet()
        twin.load_state_dict(model.state_dict(keep_vars=True), assign=True)
        return "voxkern's layers", twin
    return 'backend="voxkern"', compiled


def print_speeds(models: dict[str, torch.nn.Module], patches: Tensor, targets: Tensor) -> None:
    """They take turns, so that a busy spell slows both. The first round warms up."""
    rounds = [
        [step_seconds(one, patches, targets) for one in models.values()] for _ in range(TIMED_ROUNDS + 1)
    ]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    print(f"Forward and backward, the median of {TIMED_ROUNDS} steps:")
    for title, seconds in zip(models, medians, strict=True):
        print(f"  {title:18} {seconds * 1e3:8.1f} ms  {medians[0] / seconds:.2f}x")


def dice(predicted: Tensor, labels: Tensor, tissue: int) -> float:
    ours, theirs = predicted == tissue, labels == tissue
    return float(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()))


def save_picture(t1: Tensor, labels: Tensor, predicted: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 4.3), layout="constrained")
    tissues: dict[str, Any] = {"cmap": ListedColormap(["black", "#e69f00", "#56b4e9"]), "vmin": 0, "vmax": 2}
    panels = (
        ("T1, a held-out slice", t1, {"cmap": "gray"}),
        ("Tissue maps", labels, tissues),
        ("Predicted", predicted, tissues),
    )
    for axes, (title, slab, colours) in zip(figure.subplots(1, 3), panels, strict=True):
        axes.imshow(slab[len(slab) // 2].cpu(), origin="lower", **colours)
        axes.set_title(title)
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def kernels_run_on_a_gpu() -> bool:
    if not torch.cuda.is_available():
        return False
    try:
        with voxkern.backend("triton"):  # an empty batch launches nothing, but an unsupported GPU raises
            voxkern.nn.Conv3d(1, 1, 1, device="cuda")(torch.empty(0, 1, 1, 1, 1, device="cuda"))
    except RuntimeError as error:
        print(f"Not using the GPU: {error}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="training steps (default: %(default)s)")
    parser.add_argument("--picture", type=Path, default=Path("build/brain.png"), help="default: %(default)s")
    parser.add_argument("--weights", type=Path, help="save the trained weights there")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, but got {arguments.steps}")

    torch.manual_seed(0)
    on_gpu = kernels_run_on_a_gpu()
    device = "cuda" if on_gpu else "cpu"
    where = (
        f"through the Triton kernels on {torch.cuda.get_device_name()}"
        if on_gpu
        else "on the CPU path (no GPU)"
    )
    t1, labels = (volume.to(device) for volume in load_brain())
    print(f"MNI152 T1, {'x'.join(map(str, t1.shape))} voxels. Training {where}.", flush=True)

    torch.backends.cudnn.benchmark = True  # torch at its best
    model, batch = UNet(torch.nn.Conv3d).to(device), training_patches(t1, labels)
    with voxkern.backend("triton" if on_gpu else "torch"):
        title, fast = accelerated(model, *batch)
        train(fast, t1, labels, arguments.steps)
        print_speeds({"eager torch": model, title: fast}, *batch)
        voxkern.patch(model)  # for one call at a new size, compiling again would not pay
        with torch.no_grad():
            predicted = model(t1[None, None])[0].argmax(0)[HELD_OUT]
    scores = ", ".join(
        f"{TISSUES[tissue]} {dice(predicted, labels[HELD_OUT], tissue):.3f}" for tissue in (1, 2)
    )
    print(f"Dice on the {len(predicted)} held-out slices: {scores}")
    save_picture(t1[HELD_OUT], labels[HELD_OUT], predicted, arguments.picture)
    print(f"Saved {arguments.picture}")
    if arguments.weights:
        arguments.weights.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), arguments.weights)
        print(f"Saved {arguments.weights}")


if __name__ == "__main__":
    main()

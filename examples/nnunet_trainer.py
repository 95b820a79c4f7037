"""Train nnU-Net for a few steps, in place of `nnUNetv2_train`. Nothing here knows of voxkern."""

import argparse
import json
from pathlib import Path

import torch
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock


class nnUNetTrainer(stock.nnUNetTrainer):  # type: ignore[misc]
    """Checkpoints store this class's name, so keeping the stock one lets `nnUNetv2_predict` load them."""

    def _do_i_compile(self) -> bool:
        """Lift nnU-Net's ban on compiling for a CPU."""
        return bool(self.device.type == "cpu" or super()._do_i_compile())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="the dataset's folder in nnUNet_preprocessed")
    parser.add_argument("steps", type=int)
    parser.add_argument("device", type=torch.device)
    arguments = parser.parse_args()

    plans, dataset = (
        json.loads((arguments.dataset / name).read_text()) for name in ("nnUNetPlans.json", "dataset.json")
    )
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # `nnUNetv2_train` sets this too.
    trainer = nnUNetTrainer(
        plans | {"continue_training": False}, "3d_fullres", "all", dataset, arguments.device
    )
    trainer.num_epochs, trainer.num_iterations_per_epoch = 1, arguments.steps
    trainer.num_val_iterations_per_epoch = 1
    trainer.run_training()


if __name__ == "__main__":
    main()

"""Segment one scan with nnU-Net's predictor, but with `interpolate_argmax` in place of its export."""

import argparse
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from torch import Tensor

import voxkern

_DEFAULT_RESAMPLING = (
    "resample_data_or_seg_to_shape",
    {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None},
)


def resampled_labels(
    logits: Tensor, size: list[int], spacing: list[float], new_spacing: list[float]
) -> Tensor:
    """Resample (C, D, H, W) logits as nnU-Net does by default, and return their argmax."""
    dtype = torch.uint8 if len(logits) <= 256 else torch.int16
    has_thick_slices, axis = determine_do_sep_z_and_axis(None, spacing, new_spacing)
    if not has_thick_slices:
        return voxkern.interpolate_argmax(logits[None], size, mode="trilinear", dtype=dtype)[0]
    # nnU-Net resizes each thick slice by itself, and then takes the nearest one.
    slices, plane = logits.movedim(1 + axis, 0), [*size[:axis], *size[axis + 1 :]]
    labels = voxkern.interpolate_argmax(slices, plane, mode="bilinear", dtype=dtype)
    nearest = (2 * torch.arange(size[axis], device=labels.device) + 1) * len(labels) // (2 * size[axis])
    return labels[nearest].movedim(0, axis)


def segment(predictor: Any, files: list[str]) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the labels of the scan whose channels are in these files, and its properties for the writer."""
    plans, configuration = predictor.plans_manager, predictor.configuration_manager
    resampling = (configuration.configuration[f"resampling_fn_probabilities{end}"] for end in ("", "_kwargs"))
    if predictor.label_manager.has_regions or tuple(resampling) != _DEFAULT_RESAMPLING:
        raise ValueError("this model has regions, or its own resampling, so it needs nnU-Net's export")
    preprocessor = configuration.preprocessor_class(verbose=False)
    data, _, properties = preprocessor.run_case(files, None, plans, configuration, predictor.dataset_json)
    logits = predictor.predict_logits_from_preprocessed_data(torch.from_numpy(data)).to(predictor.device)

    new_spacing = [properties["spacing"][axis] for axis in plans.transpose_forward]
    spacing = [new_spacing[0], *configuration.spacing][-3:]  # A 2D model keeps the scan's slices.
    size = list(properties["shape_after_cropping_and_before_resampling"])
    cropped = resampled_labels(logits, size, spacing, new_spacing).cpu().numpy()
    labels = np.zeros(properties["shape_before_cropping"], cropped.dtype)
    labels[tuple(slice(*ends) for ends in properties["bbox_used_for_cropping"])] = cropped
    return labels.transpose(plans.transpose_backward), properties


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder in nnUNet_results that holds plans.json and the folds")
    parser.add_argument("scan", nargs="+", help="a file for each channel")
    parser.add_argument("--output", required=True, help="the file for the labels")
    parser.add_argument("--fold", action="append", help="(default: those that have numbers)")
    arguments = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(arguments.model, arguments.fold)
    labels, properties = segment(predictor, arguments.scan)
    predictor.plans_manager.image_reader_writer_class().write_seg(labels, arguments.output, properties)


if __name__ == "__main__":
    main()

"""Tunes one pass, and saves every candidate's time, which no tuning file keeps."""

import dataclasses

from bench.on_gpu import results
from bench.on_gpu.step import Run
from voxkern.runtime.device import Target
from voxkern.tuning import lookup
from voxkern.tuning.interface import Pass


def tune(section: str, row_name: str, pass_name: str, pass_: Pass, run: Run, target: Target) -> str:
    """A pass that an earlier step has tuned is listed again, without its candidates."""
    record = lookup.tuned_record(pass_.key, target.gpu, any_batch=False) or lookup.tune(pass_, target)
    stored = record.to_json()
    entry = {"voxkern_us": stored["triton_us"], "torch_us": stored["torch_us"], "config": stored["config"]}
    entry["algorithm"] = record.algorithm
    with results.editing_row(run, target.gpu, section, row_name) as row:
        saved = row.setdefault("passes", {}).setdefault(pass_name, {})
        saved |= entry
        if record.candidates_us:
            saved["candidates"] = [
                {
                    "algorithm": pass_.algorithm_for(config, target.gpu),
                    "config": dataclasses.asdict(config),
                    "us": round(us, 2),
                }
                for config, us in record.candidates_us.items()
            ]
    return f"Triton {entry['voxkern_us']} us, torch {entry['torch_us']} us"

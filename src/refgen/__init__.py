"""Referring expression generation: say the few words that pick an object out of a photo."""

from pathlib import Path
from typing import TYPE_CHECKING

from refgen.errors import RefgenError, require

if TYPE_CHECKING:
    from refgen.data.scenes import Example
    from refgen.inference.describe import Describer

__version__ = "0.4.0"
__all__ = ["Example", "RefgenError", "__version__", "load"]


def __getattr__(name: str) -> "type[Example]":
    """Import `Example` on first use, since it brings Pillow and NumPy with it."""
    if name != "Example":
        raise AttributeError(f"module 'refgen' has no attribute '{name}'")
    from refgen.data.scenes import Example

    return Example


def load(
    run: str | Path,
    *,
    device: str = "auto",
    weights: str | Path | None = None,
    data: str | Path | None = None,
    prompt: str | None = None,
    base_url: str | None = None,
    looks: bool = False,
) -> "Describer":
    """Load a speaker, whose `describe(image, boxes)` gives expressions for any photo.

    Args:
        run: A folder that `refgen train` wrote. Or an export, or a vision-language model as published, each by
            its folder or its name on Hugging Face. Or a served model, as `openai:MODEL`.
        device: auto, cpu, cuda, cuda:1, ...
        weights: Where the weights of its pretrained network are now: a file, or a Hugging Face model's folder.
        data: The run's data set. Only a run that does not hold its backbone's categories or weights needs it.
        prompt: What a published or served model is asked about the target.
        base_url: The address of a served model's server. Such a model gives one expression for a box, with the
            probability NaN.
        looks: Let SigLIP weigh each beam by what the box's crop shows, as `describe --looks` does.
    """
    from refgen.data.dataset import Dataset
    from refgen.inference.describe import Describer  # imports torch
    from refgen.inference.looks import Looks
    from refgen.inference.opening import open_model
    from refgen.inference.served.model import ServedModel, is_served

    if is_served(run):
        from refgen.inference.served.describing import ServedDescriber  # imports openai

        require(not (weights or data or looks), f"{run} is a served model, and takes no weights, data or looks.")
        return ServedDescriber(ServedModel(str(run), base_url or "", prompt))
    require(base_url is None, f"base_url is for a served model, and {run} is none. Name it openai:MODEL.")

    dataset = Dataset.open(data) if data else None
    opened = open_model(run, weights=Path(weights) if weights else None, dataset=dataset, prompt=prompt)
    describer = Describer(opened, device)
    if looks:
        describer.looks = Looks(device)
    return describer

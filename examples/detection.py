"""Find the boxes on which a pretrained DETR is most uncertain, and write them for an annotation tool.

Run ``python examples/detection.py [photo ...]``. It needs transformers, timm and torchvision, and downloads the model
(170 MB) once. Without arguments, it takes the sample photos of scikit-learn and matplotlib.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import sklearn.datasets
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from lightning_mcdu import estimate_uncertainty

MODEL = "facebook/detr-resnet-50"
SAMPLE_PHOTOS = [
    Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg"),
    *sorted(Path(sklearn.datasets.__file__).parent.glob("images/*.jpg")),
]


def main(paths: Sequence[str | Path] = SAMPLE_PHOTOS) -> None:
    processor = AutoImageProcessor.from_pretrained(MODEL)
    model = AutoModelForObjectDetection.from_pretrained(MODEL)
    class_names = model.config.id2label

    def load_photos(paths: list[str | Path]) -> dict[str, Any]:
        # Without resizing, the boxes are in the pixels of the files.
        inputs = processor([Image.open(path).convert("RGB") for path in paths], do_resize=False, return_tensors="pt")
        return {**inputs, "file_name": [Path(path).name for path in paths]}

    # DETR was trained with dropout in its transformer, so it needs no `add_dropout`.
    result = estimate_uncertainty(
        model,
        DataLoader(list(paths), batch_size=2, collate_fn=load_photos),
        num_passes=20,
        acquisition="total_entropy",
        class_names=class_names,
        id_fn=lambda batch: batch["file_name"],
    )
    for index in result.picks.tolist():
        print(f"{result.id[index]}: total entropy {result.total_entropy[index]:.2f}")
        boxes = result.detections[index]
        for row in range(min(4, len(boxes["scores"]))):
            name = class_names[int(boxes["labels"][row])]
            spread = boxes["box_std"][row].mean()
            print(f"  {name:<14} score {boxes['scores'][row]:.2f}  BALD {boxes['bald'][row]:.3f}  ±{spread:.1f} pixels")
    result.plot().savefig("detection.png")
    print(f"Drew detection.png, and wrote {result.save('detection_export')}/picks.coco.json")


if __name__ == "__main__":
    main(sys.argv[1:] or SAMPLE_PHOTOS)

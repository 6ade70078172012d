"""From a photo to a picture with its objects boxed: OWL-ViT, then one call of flashnms.

    python examples/detect.py [--photo street.jpg --find car bicycle]

The default photo is scikit-image's `astronaut`: Eileen Collins, by NASA, in the public domain.
The model is OWL-ViT by Google (Apache-2.0). Its first use downloads about 600 MB.
"""

import argparse
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageDraw, ImageOps
from transformers import OwlViTForObjectDetection, OwlViTProcessor

import flashnms

cli = argparse.ArgumentParser(description="Box the named objects in a photo.")
cli.add_argument("--photo", type=argparse.FileType("rb"))
cli.add_argument("--find", nargs="+", default=["human face", "rocket", "flag", "nasa badge"])
cli.add_argument("--score", type=float, default=0.1, help="the score that a box must exceed")
cli.add_argument("--model", default="google/owlvit-base-patch32", help="a hub name or a folder")
cli.add_argument("--out", type=Path, default=Path("out/example.png"))
options = cli.parse_args()

photo = Image.open(options.photo) if options.photo else Image.fromarray(skimage.data.astronaut())
photo = ImageOps.exif_transpose(photo).convert("RGB")
processor = OwlViTProcessor.from_pretrained(options.model)
model = OwlViTForObjectDetection.from_pretrained(options.model)
with torch.inference_mode():
    raw = model(**processor(text=[options.find], images=photo, return_tensors="pt"))

# The head gives [1, 576, 4] centres and sizes in 0..1, and [1, 576, classes] logits.
detections = flashnms.postprocess(
    raw.pred_boxes,
    raw.logits,
    iou_threshold=0.3,
    score_threshold=options.score,
    box_format="cxcywh",
    sigmoid=True,
)
found = flashnms.unpad(detections)[0]

canvas = ImageDraw.Draw(photo)
pixels = found.boxes.clamp(0, 1) * torch.tensor(photo.size * 2)
for box, score, label in zip(pixels.round().tolist(), found.scores, found.labels, strict=True):
    caption = f"{options.find[label]} {score:.2f}"
    print(caption, box)
    canvas.rectangle(box, outline="yellow", width=2)
    canvas.text(
        (box[0] + 4, box[1] + 2), caption, stroke_width=2, stroke_fill="black", font_size=14
    )
options.out.parent.mkdir(parents=True, exist_ok=True)
photo.save(options.out)
print(f"{len(pixels)} objects, drawn in {options.out}")

"""Classifies an image with a pretrained ImageNet model. It needs `pip install ".[arm,onnx,torch]" timm`.

    python examples/classify.py photo.jpg
    python examples/classify.py photo.jpg --model resnet18.a1_in1k
    python examples/classify.py photo.jpg --target raspberry-pi-4 --out pi    # then see board/classify.c

timm downloads the weights from the Hugging Face Hub on the first run.
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps

import tvmconv

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("image", type=Path)
parser.add_argument("--model", default="mobilenetv2_100.ra_in1k", help="a timm name (default: %(default)s)")
parser.add_argument("--target", help="also export the network as a C library for this target")
parser.add_argument("--out", type=Path, default=Path("board"), help="the export's directory (default: %(default)s)")
arguments = parser.parse_args()

image = ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB")
model = timm.create_model(arguments.model, pretrained=True).eval()
x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]

program = torch.onnx.export(model, (x,), input_names=["image"], output_names=["logits"], verbose=False)
network = tvmconv.compile(program.model_proto)
probabilities = torch.from_numpy(network(x.numpy()))[0].softmax(0)

labels = timm.data.ImageNetInfo(timm.data.infer_imagenet_subset(model))
for index in probabilities.topk(5).indices.tolist():
    print(f"{probabilities[index]:6.1%}  class {index}: {labels.index_to_description(index)}")

if arguments.target:
    tvmconv.export(network, target=arguments.target, out=arguments.out)
    x.numpy().tofile(arguments.out / "input.bin")
    print(f"Wrote the library, and the preprocessed image as input.bin, to {arguments.out}")

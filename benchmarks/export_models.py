"""Writes timm and torchvision models as ONNX files: `python -m benchmarks.export_models DIRECTORY [NAME...]`."""

import argparse
from pathlib import Path

import timm
import torch
import torchvision

DEFAULT_MODELS = (
    "mobilenetv2_100",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "convnext_atto",
    "regnety_004",
    "shufflenet_v2_x1_0",
    "resnext50_32x4d",
    "resnet18",
)


@torch.no_grad()
def create_model(name: str, size: int) -> torch.nn.Module:
    """Return the model with seeded random weights, in which every layer affects the output.

    The default initialisation sets biases to 0, and the scales of residual branches to 0 or 1e-6, which would hide
    errors in those layers.
    """
    torch.manual_seed(0)
    model = timm.create_model(name) if timm.is_model(name) else torchvision.models.get_model(name)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.squeeze().ndim == 1:
            parameter.uniform_(0.5, 1)
    # Statistics near those of the data keep the activations from vanishing or overflowing with depth.
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    model.eval()
    for norm in norms:
        norm.train().momentum = 1
    model(torch.randn(2, 3, size, size))
    for norm in norms:
        norm.get_buffer("running_mean").add_(
            0.1 * torch.randn(norm.num_features) * norm.get_buffer("running_var").sqrt()
        )
        norm.get_buffer("running_var").mul_(1 + 0.5 * torch.rand(norm.num_features))
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where to write NAME.onnx")
    parser.add_argument("names", nargs="*", default=DEFAULT_MODELS, help="timm or torchvision names")
    parser.add_argument("--size", type=int, default=224, help="the input's height and width")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's TorchScript-based exporter")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        path = arguments.directory / f"{name}.onnx"
        torch.onnx.export(
            create_model(name, arguments.size),
            (torch.zeros(arguments.batch, 3, arguments.size, arguments.size),),
            path,
            input_names=["image"],
            output_names=["logits"],
            dynamo=not arguments.torchscript,
            external_data=False,
            verbose=False,
        )
        print(path, flush=True)


if __name__ == "__main__":
    main()

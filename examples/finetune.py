"""Fine-tunes a MobileNetV2 on the CPU. It needs `pip install ".[torch]" transformers`.

    python examples/finetune.py google/mobilenet_v2_1.0_224    # a checkpoint's name or directory
    python examples/finetune.py                                # random weights, with no download

The task is to classify stripes as horizontal or vertical. Replace `generate_batches` with your own DataLoader.
"""

import argparse
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForImageClassification, MobileNetV2Config

import tvmconv.torch


def generate_batches(batch_count: int, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for _ in range(batch_count):
        labels = torch.randint(2, (8,))
        stripes = torch.randn(8, 3, size, 1).expand(-1, -1, -1, size)
        images = torch.where(labels.view(8, 1, 1, 1) == 1, stripes, stripes.mT).contiguous()
        yield images + 0.3 * torch.randn_like(images), labels


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("checkpoint", nargs="?")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--size", type=int, default=224)
options = parser.parse_args()

torch.manual_seed(0)
if options.checkpoint:
    model = AutoModelForImageClassification.from_pretrained(
        options.checkpoint, num_labels=2, ignore_mismatched_sizes=True
    )
else:
    model = AutoModelForImageClassification.from_config(MobileNetV2Config(num_labels=2))
model.train()

tvmconv.torch.accelerate(model, example_input=torch.zeros(1, 3, options.size, options.size))  # The only change.
print(tvmconv.torch.report(model))

optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
for step, (images, labels) in enumerate(generate_batches(options.steps, options.size), 1):
    start = time.perf_counter()
    optimiser.zero_grad()
    loss = model(images, labels=labels).loss
    loss.backward()
    optimiser.step()
    print(f"step {step:3}  loss {loss.item():.3f}  {time.perf_counter() - start:.2f} s")

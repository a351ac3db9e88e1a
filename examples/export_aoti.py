"""Compiles the kNN classifier of digits into an AOTInductor package, for examples/cpp to run."""

import argparse
from pathlib import Path

import image_data
import torch
from export_torchscript import Classifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="ends in .pt2")
    parser.add_argument("--device", default="cpu", help="a package serves one kind of device")
    arguments = parser.parse_args()

    images, labels = (part.to(arguments.device) for part in image_data.load_digits())
    model = Classifier(images[:1500], labels[:1500]).to(arguments.device)
    any_batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(model, (images[:8],), dynamic_shapes=any_batch)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(arguments.path))

    predicted = torch._inductor.aoti_load_package(path)(images[1500:]).argmax(1)
    accuracy = (predicted == labels[1500:]).float().mean().item()
    print(f"wrote {path}; reloaded, its held-out accuracy is {accuracy:.4f}")


if __name__ == "__main__":
    main()

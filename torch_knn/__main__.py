"""`python -m torch_knn`: what was built, and what it runs on."""

import platform

import torch

from torch_knn._library import BUILD, PACKAGE


def describe() -> dict[str, str]:
    facts = {
        "torch_knn": f"{BUILD.version} in {PACKAGE}",
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} (built for {BUILD.torch})",
        "CUDA toolkit": BUILD.cuda or "none: built for the CPU only",
        "architectures": BUILD.architectures or "none",
        "cpu": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    }
    if not torch.cuda.is_available():
        return facts | {"cuda": "no device"}
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        facts[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}"
    return facts


if __name__ == "__main__":
    for name, value in describe().items():
        print(f"{name:<15}{value}")

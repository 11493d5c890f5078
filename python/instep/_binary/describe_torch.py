"""What a build needs to know about torch. CMake and setup.py run this file as a script."""

import os
import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import torch


def identity() -> list[str]:
    """The version and the variant. A module suits only the torch that has the same of both."""
    facts = {
        "commit": torch.version.git_version,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "debug": torch.version.debug,
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
    }
    return [str(torch.__version__), " ".join(f"{name}={fact}" for name, fact in facts.items())]


def for_cmake() -> str:
    """The list that cmake/torch.cmake takes apart."""
    version, variant = identity()
    architectures = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    root, abi = os.path.dirname(torch.__file__), int(torch.compiled_with_cxx11_abi())
    facts = version, root, abi, torch.version.cuda or 0, architectures or 0, variant
    return ";".join(map(str, facts))


if __name__ == "__main__":
    print(for_cmake(), end="")

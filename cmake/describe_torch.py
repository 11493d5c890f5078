"""Print what CMake needs to know about the torch that this interpreter imports."""

import pathlib
import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import torch

print(torch.__version__, pathlib.Path(torch.__file__).parent, sep=";", end=";")
print(int(torch.compiled_with_cxx11_abi()), end="")

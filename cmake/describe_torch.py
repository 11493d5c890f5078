"""Print what CMake needs to know about the torch that this interpreter imports."""

import pathlib
import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import torch

print(torch.__version__, pathlib.Path(torch.__file__).parent, sep=";", end=";")
architectures = torch._C._cuda_getArchFlags() if torch.version.cuda else None
print(int(torch.compiled_with_cxx11_abi()), torch.version.cuda or 0, sep=";", end=";")
print(architectures or 0, end="")

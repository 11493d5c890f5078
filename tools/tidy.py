"""Run clang-tidy on every C++ file that the build compiles: python tools/tidy.py BUILD JOBS"""

import concurrent.futures
import json
import pathlib
import re
import subprocess
import sys
import sysconfig
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent


def for_clang(entry):
    """clang does not know nvcc's options, and wants cuRAND's headers, which torch brings."""
    if not entry["file"].endswith(".cu"):
        return entry
    packages = pathlib.Path(sysconfig.get_path("platlib"))
    plan = subprocess.run(
        [entry["command"].split()[0], "--dryrun", entry["file"]], capture_output=True, text=True
    )
    toolkit = re.search(r"TOP=(.*)", plan.stderr)[1]
    folders = [packages / "torch" / "include", *packages.glob("nvidia/*/include")]
    arguments = ["clang++", "-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-std=c++20"]
    arguments += [
        "-Wno-unknown-cuda-version",
        f"-I{ROOT}/csrc",
        *(f"-idirafter{f}" for f in folders),
    ]
    return {
        "directory": entry["directory"],
        "file": entry["file"],
        "arguments": [*arguments, entry["file"]],
    }


def separately(entry):
    """The entries of the files that a unity build joins. Each must also compile on its own."""
    joined = entry["file"]
    if pathlib.Path(joined).parent.name != "Unity":
        return [entry]
    names = re.findall(
        r'#include ".*?(csrc/[^"]+|tests/(?:simulator|cpp)/[^/"]+)"',
        pathlib.Path(joined).read_text(),
    )
    command = entry["command"].replace("-Wno-subobject-linkage", "").replace("-Wno-tsan", "")
    return [
        entry | {"file": f"{ROOT}/{name}", "command": command.replace(joined, f"{ROOT}/{name}")}
        for name in names
    ]


def main(build, jobs):
    commands = json.loads(pathlib.Path(build, "compile_commands.json").read_text())
    entries = [entry for command in commands for entry in separately(command)]
    # The tests build some files again under sanitizers, which gives nothing new to check.
    sanitized = {entry["file"]: entry for entry in entries if "-fsanitize" in entry["command"]}
    plain = [entry for entry in entries if "-fsanitize" not in entry["command"]]
    only_sanitized = sanitized.keys() - {entry["file"] for entry in plain}
    ours = [
        for_clang(entry)
        for entry in plain + [sanitized[file] for file in only_sanitized]
        if entry["file"].startswith((f"{ROOT}/csrc/", f"{ROOT}/tests/"))
    ]
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "compile_commands.json").write_text(json.dumps(ours))

        def check(file):
            command = ["clang-tidy", "--quiet", "-p", folder, file]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode == 0

        with concurrent.futures.ThreadPoolExecutor(int(jobs)) as pool:
            passed = list(pool.map(check, sorted({entry["file"] for entry in ours})))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files pass")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Before a requirements file is installed: take torch's CPU build, or say what comes instead."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

NOTICE = """
About to download torch {version} for Linux, which brings about 3 GB of CUDA libraries.
Nothing here uses a GPU. To take the CPU build instead, press Ctrl-C, copy the --index-url that
https://pytorch.org/get-started/locally/ shows for Linux and CPU, and run make again with
TORCH_INDEX=that-address.
"""


def main(requirements: Path) -> None:
    if sys.platform != "linux":  # elsewhere, the usual build is the CPU's
        return
    (version,) = re.findall(r"(?m)^torch==(\S+)", requirements.read_text(encoding="utf-8"))
    pip = [sys.executable, "-m", "pip"]
    if index := os.environ.get("TORCH_INDEX"):
        only_torch = ["--no-deps", "--index-url", index, f"torch=={version}+cpu"]
        if subprocess.run([*pip, "install", "--quiet", *only_torch]).returncode:
            sys.exit(f"TORCH_INDEX has no CPU build of torch {version}; check it, or leave it out")
    elif not importlib.util.find_spec("torch"):
        offered = subprocess.run([*pip, "index", "versions", "torch"], capture_output=True)
        if f"{version}+cpu".encode() not in offered.stdout:
            print(NOTICE.format(version=version), file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

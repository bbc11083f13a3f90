"""Outside programs that tests run. A missing one skips the test, but fails it in CI."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def program(name):
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
    return found

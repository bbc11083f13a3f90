"""The kernels without Python: under the sanitizers, on ARM, and on CPUs older than this one."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest
from programs import program

from snugfit.ops.backends import native

ROOT = Path(__file__).parents[2]
on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


def build(folder, flags, *options):
    run(program("cmake"), "-S", ROOT, "-B", folder, f"-DCMAKE_CXX_FLAGS={flags}", *options)
    run(program("cmake"), "--build", folder, "--parallel", "2")
    return folder / "compare_levels"


def test_every_level_is_clean_under_asan_and_ubsan(tmp_path):
    levels = {path.stem for path in (ROOT / "csrc/targets").iterdir()}
    absent = levels - {name.replace("-", "_") for name in native.LEVELS}
    flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"
    built = build(tmp_path, flags, f"-DUNSANITIZED={';'.join(absent)}")
    assert run(built) == list(native.LEVELS)[1:]


@on_x86_linux
def test_neon_under_qemu(tmp_path):
    qemu, compiler = program("qemu-aarch64"), program("aarch64-linux-gnu-g++")
    system = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    built = build(tmp_path, "-O2 -static", f"-DCMAKE_CXX_COMPILER={compiler}", *system)
    assert run(qemu, "-cpu", "neoverse-n1", built) == ["portable", "neon"]
    assert run(qemu, "-cpu", "cortex-a53", built, "1") == ["portable"]


@on_x86_linux
def test_no_newer_instruction_leaks_into_an_older_level(tmp_path):
    qemu = program("qemu-x86_64")
    built = build(tmp_path, "-Og")  # little is inlined, so a function shared by two levels shows
    assert run(qemu, "-cpu", "Nehalem", built, "4") == ["portable"]
    assert run(qemu, "-cpu", "Haswell", built, "4") == ["portable", "avx2"]

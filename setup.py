"""Builds the optional CPU kernels. All other settings are in pyproject.toml."""

import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/scrimp/ops/compiled/csrc")
HEADERS = sorted(SOURCES.glob("*.h"))
CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in HEADERS))
FLAGS = ["-std=c++20", "-O2", "-g0", "-fopenmp", "-fvisibility=hidden", "-fno-math-errno"]
FLAGS += ["-ffp-contract=fast"]
TARGETS = {"avx2": "haswell", "avx512": "skylake-avx512"}

extensions = [
    Extension(
        f"scrimp.ops.compiled._{name}",
        [str(SOURCES / f"{name}.cpp")],
        depends=list(map(str, HEADERS)),
        define_macros=[("SOURCES_CHECKSUM", str(CHECKSUM))],
        extra_compile_args=[*FLAGS, f"-march={architecture}"],
        extra_link_args=["-fopenmp"],
        optional=True,  # without a compiler, scrimp runs on torch's operators
    )
    for name, architecture in TARGETS.items()
]
is_supported = (platform.system(), platform.machine()) == ("Linux", "x86_64")
setup(ext_modules=extensions if is_supported else [], options={"build_ext": {"parallel": 2}})

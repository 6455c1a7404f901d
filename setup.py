"""Builds the optional CPU kernels. All other settings are in pyproject.toml."""

import os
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
# The kernels use nothing of Python's, so one build serves every version. A wheel must have them.
IS_FOR_A_WHEEL = bool(os.environ.get("SCRIMP_WHEEL"))

extensions = [
    Extension(
        f"scrimp.ops.compiled._{name}",
        [str(SOURCES / f"{name}.cpp")],
        depends=list(map(str, HEADERS)),
        define_macros=[("SOURCES_CHECKSUM", str(CHECKSUM))],
        extra_compile_args=[*FLAGS, f"-march={architecture}"],
        extra_link_args=["-fopenmp"],
        optional=not IS_FOR_A_WHEEL,  # without a compiler, scrimp runs on torch's operators
        py_limited_api=IS_FOR_A_WHEEL,
    )
    for name, architecture in TARGETS.items()
]
is_supported = (platform.system(), platform.machine()) == ("Linux", "x86_64")
options: dict[str, dict[str, object]] = {"build_ext": {"parallel": 2}}
if IS_FOR_A_WHEEL:
    options["bdist_wheel"] = {"py_limited_api": "cp311"}
setup(ext_modules=extensions if is_supported else [], options=options)

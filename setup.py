"""What pyproject.toml cannot say: NumPy's header path, and a package outside `fuser/`."""

from glob import glob

import numpy
from setuptools import Extension, find_packages, setup

setup(
    packages=[*find_packages(include=["fuser", "fuser.*"]), "fuser.codegen_templates"],
    package_dir={"fuser": "fuser", "fuser.codegen_templates": "codegen_templates"},
    include_package_data=False,
    package_data={"": ["**/*"]},
    exclude_package_data={"": ["*.pyc", "*.so", "*native/*"]},
    ext_modules=[
        Extension(
            "fuser.runtime._native",
            sources=sorted(glob("fuser/runtime/native/*.c")),
            depends=sorted(glob("fuser/runtime/*/*.h")),
            include_dirs=[numpy.get_include()],
            libraries=["m", "dl", "pthread"],
            extra_compile_args=[
                "-std=gnu11",
                "-O2",
                "-fwrapv",
                "-ffp-contract=off",
                "-fvisibility=hidden",
                "-Wall",
            ],
        )
    ],
)

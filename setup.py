"""Hands the extension to `builder/`. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip does not put the checkout there

from builder import BuildError
from builder.extension import build_extension
from builder.request import wants_extension


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            build_extension(Path(self.get_ext_fullpath(ext.name)), Path(self.build_temp))
        except BuildError as error:
            raise CompileError(str(error)) from None


setup(
    ext_modules=[Extension("cudakern._C", sources=[])] if wants_extension() else [],
    cmdclass={"build_ext": BuildKernels},
)

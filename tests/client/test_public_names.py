import subprocess
import sys

import levelfleet


def test_every_exported_name_is_there():
    assert {"Client", "load_spec", "SpecError"} <= set(levelfleet.__all__)
    assert [getattr(levelfleet, name).__name__ for name in levelfleet.__all__] == levelfleet.__all__


def test_the_package_and_the_commands_import_no_large_library():
    code = "import sys, levelfleet.cli; print({'grpc', 'numpy', 'pydantic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

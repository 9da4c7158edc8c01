import subprocess
import sys

from tests.support import PROJECT


def test_the_script_named_kernels_does_not_hide_the_package_of_that_name_from_its_neighbours(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("from kernels.part import WHOSE")
    (tmp_path / "kernels" / "part.py").write_text("WHOSE = 'theirs'")
    program = "import sys; sys.path[:0] = sys.argv[1:]; from kernels import WHOSE; print(WHOSE)"
    command = [sys.executable, "-c", program, PROJECT / "benchmarks", tmp_path]
    assert subprocess.check_output(command, text=True).strip() == "theirs"

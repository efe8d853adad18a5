import subprocess
import sys

import pytest

DOCTOR = ["-m", "latentserve", "doctor"]


def output_of(*words):
    done = subprocess.run(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, done.stdout


def test_doctor_checks_collectives_and_times_the_links():
    code, output = output_of(*DOCTOR, "--device", "cpu", "--ranks", "2")
    assert (code, output.count("over gloo: passed"), output.count("GB/s a link")) == (0, 1, 2), output


@pytest.mark.gpu
def test_doctor_captures_nccl_in_a_graph():
    code, output = output_of(*DOCTOR, "--device", "cuda:0")
    assert (code, "from a CUDA graph: passed" in output) == (0, True), output

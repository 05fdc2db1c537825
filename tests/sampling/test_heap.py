"""The heap keeps freed blocks for the next call of the model, unless the user has configured it."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from lightning_mcdu.sampling.heap import set_trim_threshold

def count_page_faults():
    start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**23 for _ in range(16)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count

set_trim_threshold(0)
count_page_faults()
print(count_page_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the thresholds are those of glibc")
def test_a_second_allocation_has_no_page_faults_unless_the_user_set_a_threshold():
    def count_page_faults(**variables):
        return int(subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | variables))

    assert 4 * count_page_faults() < count_page_faults(MALLOC_TRIM_THRESHOLD_="0")

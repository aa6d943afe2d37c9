import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_gives_its_parents_answer_on_as_many_threads(tmp_path):
    command = [sys.executable, "-m", "tests.distributed.forks", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()[-6:]]
    assert reports == [[2, reports[0][1]]] * 6

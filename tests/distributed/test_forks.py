import json
import os

import pytest

from tests import processes


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_gives_its_parents_answer_on_as_many_threads(tmp_path):
    printed = processes.output_of("-m", "tests.distributed.forks", tmp_path)
    reports = [json.loads(line) for line in printed.splitlines()[-6:]]
    assert reports == [[2, reports[0][1]]] * 6

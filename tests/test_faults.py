"""A short run of benchmarks/faults.py."""

import json
import subprocess
import sys

from tests.support import ROOT


def run_faults(*words):
    command = [sys.executable, ROOT / "benchmarks/faults.py", "--json", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stderr)
    assert done.stdout
    return done.returncode, json.loads(done.stdout)


def test_under_every_kind_of_fault_no_binary_is_wrong_and_no_job_stops():
    status, result = run_faults("--faults=700")
    assert (result["wrong binary"], result["stopped job"], status) == (0, 0, 0), "\n".join(result["first failures"])
    assert all(result["landed"].values()) and result["checked"] > result["compiled"] > 0 < result["tuned"], result


def test_the_same_faults_break_stock_tritons_cache():
    status, result = run_faults("--faults=300", "--stock")
    assert result["wrong binary"] and result["stopped job"] and status == 1, result

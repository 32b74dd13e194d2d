"""`knobs cache pull` beside a job that fetches the same entries one by one, from a slow S3 server. Needs no GPU.

python benchmarks/bucket.py [--entries N] [--delay MS]

The server is the tests' SeaweedFS, which scripts/test installs. It runs on this machine, and shares its cores.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

HERE = os.path.dirname(os.path.realpath(__file__))
sys.path[:] = [*(folder for folder in sys.path if folder != HERE), os.path.dirname(HERE)]

from benchmarks.cache import VARIANTS, compile_matmul, environment, report  # noqa: E402
from tests.backends.cache.s3 import Relay, s3_server  # noqa: E402
from tests.backends.cache.support import key, key_folders  # noqa: E402

ONE_BY_ONE = """
import sys
from knobs.backends.cache import FileCacheManager
for key in sys.argv[1:]:
    with FileCacheManager(key) as manager:
        assert manager.get_group("matmul.json")
"""


def fill(folder, keys):
    """Each entry has the files of one real kernel. Returns their size."""
    import knobs
    from knobs.backends.cache import FileCacheManager

    with knobs.cache.scope(dir=f"{folder}/model"):
        kernel = compile_matmul(VARIANTS[0])
    model = f"{folder}/model/{key_folders(f'{folder}/model').pop()}"
    files = {}
    for name in (f"matmul.{kind}" for kind in (*kernel.asm, "json")):
        with open(f"{model}/{name}", "rb") as file:
            files[name] = file.read()
    with knobs.cache.scope(dir=f"{folder}/source"):
        for each in keys:
            with FileCacheManager(each) as manager:
                manager.get_group("matmul.json")
                manager.put_group("matmul.json", {name: manager.put(data, name) for name, data in files.items()})
    return sum(map(len, files.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=500)
    parser.add_argument("--delay", type=float, default=30, help="milliseconds added to each request")
    arguments = parser.parse_args()
    keys = list(map(key, range(arguments.entries)))
    with (
        tempfile.TemporaryDirectory() as folder,
        s3_server() as server,
        Relay(server, lambda *_: time.sleep(arguments.delay / 1000)) as relay,
    ):
        variables = {**server.variables(port=relay.port), "KNOBS_CACHE_REMOTE": server.new_url()}
        variables["KNOBS_CACHE_SIGNING_KEY"] = "key"

        def run(machine, *command):
            """Wall and CPU seconds of a new process, from its start to its end."""
            env = {name: text for name, text in environment(f"{folder}/{machine}").items() if "AWS_" not in name}
            began, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([sys.executable, *command], env=env | variables, stdout=subprocess.DEVNULL, check=True)
            times = time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            assert key_folders(f"{folder}/{machine}") == set(keys)
            return times

        size = fill(folder, keys)
        cores = len(os.sched_getaffinity(0))
        print(f"{len(keys)} entries of {size / 1000:.0f} kB, {arguments.delay:g} ms a request, {cores} cores")
        print(f"{'push':34}{run('source', '-m', 'knobs', 'cache', 'push')[0]:9.3f} s")
        pull, cpu = min(run(f"pull-{number}", "-m", "knobs", "cache", "pull") for number in range(3))
        report("pull", pull, run("job", "-c", ONE_BY_ONE, *keys)[0], "s", 0.1, "one by one")
        print(f"{'pull, CPU time of the command':34}{cpu:9.3f} s")


if __name__ == "__main__":
    main()

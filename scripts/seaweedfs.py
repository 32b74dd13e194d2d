"""Installs SeaweedFS, the S3 server of the tests, from conda-forge into the folder that is named. Needs no conda."""

import asyncio
import sys
import tempfile

import rattler


async def install(folder: str) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        gateway = rattler.Gateway(cache_dir=downloads)
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], ["seaweedfs>=4.18"], gateway=gateway, virtual_packages=machine)
        await rattler.install(records, folder, cache_dir=downloads, show_progress=False)


asyncio.run(install(sys.argv[1]))

"""Tests through E2B's own Python SDKs. `tests/lab/e2b` starts the server, and runs each module."""

import importlib.metadata
import os
import time
import unittest

import httpx
from e2b import Sandbox

IS_NEWEST = importlib.metadata.version("e2b") != "2.31.0"
OTHER_KEY = os.environ["OTHER_KEY"]
# In seconds. Only a failure takes this long, so it suits a crowded machine.
PATIENCE = 60

web = httpx.Client(timeout=PATIENCE, limits=httpx.Limits(max_keepalive_connections=0))


class Case(unittest.TestCase):
    kind = Sandbox

    def create(self, **options):
        sandbox = self.kind.create(**options)
        self.addCleanup(sandbox.kill)
        return sandbox

    def fails(self, complaint, error=Exception):
        return self.assertRaisesRegex(error, complaint)

    def wait_until(self, holds):
        for _ in range(1200):
            if holds():
                return
            time.sleep(0.05)
        self.fail("it did not happen in a minute")


class Shared(Case):
    """Its tests have one sandbox between them."""

    @classmethod
    def setUpClass(cls):
        cls.box = cls.kind.create(envs={"OF_SANDBOX": "1"})
        cls.addClassCleanup(cls.box.kill)

    def run_command(self, command, **options):
        return self.box.commands.run(command, **options).stdout

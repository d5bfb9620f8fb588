"""The operator allows *.example.test, and denies bad.example.test."""

import json

from e2b import ALL_TRAFFIC, Sandbox

from . import Case


class Network(Case):
    def fetch(self, box, host):
        """The page, or else what the command is told."""
        result = box.commands.run(f"curl -s http://{host}.test/; true")
        return result.stdout.strip() or result.stderr

    def test_the_operators_policy_holds_and_a_denial_reaches_stderr(self):
        box = self.create(allow_internet_access=True)
        self.assertEqual(self.fetch(box, "good.example"), "hello from good.example.test")
        self.assertIn("outgate: denied bad.example.test: the rule", self.fetch(box, "bad.example"))
        self.assertIn("denied outside.test: no rule allows it", self.fetch(box, "outside"))
        self.assertEqual(box.commands.run("true").stderr, "")

    def test_a_caller_narrows_it_and_changes_that_while_it_runs(self):
        only = lambda *hosts: {"allow_out": list(hosts), "deny_out": [ALL_TRAFFIC]}
        box = self.create(network=only("good.example.test"))
        self.assertIn("hello", self.fetch(box, "good.example"))
        self.assertIn("narrowed to other destinations", self.fetch(box, "unlisted.example"))
        self.assertEqual(box.get_info().network["allow_out"], ["good.example.test"])
        box.update_network(only("later.example.test"))
        self.assertIn("narrowed", self.fetch(box, "good.example"))
        self.assertIn("hello", self.fetch(box, "later.example"))
        box.update_network({})
        self.assertIn("hello", self.fetch(box, "good.example"))
        box.update_network({"deny_out": ["203.0.113.0/24"]})
        self.assertIn("denied", self.fetch(box, "unlisted.example"))
        box.update_network({"allow_out": []})
        self.assertIn("narrowed", self.fetch(box, "unlisted.example"))
        closed = self.create(allow_internet_access=False)
        self.assertIn("narrowed", self.fetch(closed, "unlisted.example"))

    def test_a_caller_cannot_widen_it(self):
        box = self.create(network={"allow_out": ["*.test", ALL_TRAFFIC]})
        for options in {"allow_out": ["*.test"]}, {"allow_out": ["*"]}:
            box.update_network(options)
            self.assertIn("denied", self.fetch(box, "outside"))
            self.assertIn("denied", self.fetch(box, "bad.example"))
        for entry in "outside.test", "bad.example.test", "203.0.113.0/24":
            with self.fails(f"400.*the operator does not allow {entry}"):
                Sandbox.create(network={"allow_out": ["good.example.test", entry]})
            with self.fails(f"400.*the operator does not allow {entry}"):
                box.update_network({"allow_out": [entry]})

    def test_a_header_rule_is_a_secret(self):
        def rules(token):
            headers = {"Authorization": f"Bearer {token}", "X-Stage": "test"}
            return {"rules": {"echo.example.test": [{"transform": {"headers": headers}}]}}

        box = self.create(network=rules("first-token-0123456789"))
        echo = "curl -sS -H 'Authorization: Bearer own' https://echo.example.test/"
        said = box.commands.run(echo).stdout
        self.assertIn("Authorization: Bearer outgate-HEADER", said)
        self.assertIn("x-stage: test", said)
        said += box.commands.run("env; curl -s http://echo.example.test/plain").stdout
        box.update_network(rules("second-token-0123456789"))
        said += box.commands.run(echo).stdout + json.dumps(box.get_info().network)
        self.assertNotIn("token-0123456789", said)

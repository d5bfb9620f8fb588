import hashlib
import os

from . import Shared


class Large(Shared):
    def test_a_gigabyte_goes_in_and_comes_out(self):
        block, sent, received = os.urandom(1_000_000), hashlib.md5(), hashlib.md5()

        def blocks():
            for number in range(1000):
                sent.update(piece := number.to_bytes(4) + block)
                yield piece

        self.box.files.write("large", blocks())
        for piece in self.box.files.read("large", format="stream"):
            received.update(piece)
        self.assertEqual(sent.digest(), received.digest())

    def test_a_form_streams_too(self):
        self.box.files.write("form", bytes(200_000_000))
        self.assertEqual(self.box.files.get_info("form").size, 200_000_000)

"""The packages of examples/code-interpreter are in the template."""

import base64

from . import interpreter


class Template(interpreter.Interpreter):
    def test_each_figure_is_an_image(self):
        code = "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar([1], [2]);"
        for prefix in "", "%matplotlib inline\n":
            run = self.box.run_code(prefix + code)
            self.assertIsNone(run.error)
            images = [base64.b64decode(it.png) for it in run.results]
            self.assertEqual([it[:4] for it in images], [b"\x89PNG"] * 2)
            self.assertNotEqual(images[0], images[1])

    def test_tables_magics_and_shell_commands(self):
        table = self.box.run_code("import pandas\npandas.DataFrame({'a': [1]})").results[0]
        self.assertIn("<table", table.html)
        self.assertEqual(self.box.run_code("!id -un").logs.stdout, ["user\n"])
        self.assertEqual(self.box.run_code("%pwd").text, "'/home/user'")

import re
import runpy
from pathlib import Path


def test_the_examples_in_the_page_on_layouts_hold(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "layouts.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    (tmp_path / "examples.py").write_text("\n".join(examples))
    runpy.run_path(str(tmp_path / "examples.py"))

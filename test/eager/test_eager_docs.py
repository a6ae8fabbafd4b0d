import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["eager.md", "migrating.md"])
def test_examples_run_as_written(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), flags=re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})

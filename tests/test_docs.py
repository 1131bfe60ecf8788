import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/crf.md"])
def test_the_layers_examples_run(page):
    examples, names = EXAMPLE.findall((ROOT / page).read_text(encoding="utf-8")), {}
    for example in examples:
        exec(example, names)
    assert names["refined"].shape == names["logits"].shape

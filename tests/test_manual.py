"""The manual: its Python examples run, in order and a process a page, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support.processes import run_python

import dnnjit as dj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKS = {"frameworks.md": pytest.mark.slow}
# What an example takes for granted, by a word in it.
PREMISES = {
    "model.generate(": """
import transformers
transformers.logging.set_verbosity_error()
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=32)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
prompt = dict(input_ids=torch.tensor([[1, 5, 7]]), max_new_tokens=3)
"""
}


def examples(page):
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        yield from (premise for word, premise in PREMISES.items() if word in example)
        yield example


def can_run(example):
    """Without a GPU its example is left out. Without a package or a driver, the page is skipped."""
    for package in ("torch", "transformers", "onnx", "pyopencl"):
        if re.search(rf"import .*\b{package}\b", example):
            pytest.importorskip(package)
    if 'Engine("opencl")' in example:
        try:
            dj.Engine("opencl")
        except dj.Error as error:
            pytest.skip(str(error))
    return 'device="cuda"' not in example or pytest.importorskip("torch").cuda.is_available()


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=MARKS.get(page.name, ())) for page in PAGES if any(examples(page))]
)
def test_the_examples_run(page, tmp_path):
    blocks = list(filter(can_run, examples(page)))
    code = f"os.chdir({str(tmp_path)!r})\nnames = {{}}\nfor block in {blocks!r}: exec(block, names)\nprint('done')"
    printed = run_python(code)
    assert printed.endswith("done")
    if page.name == "graphs.md":
        assert printed.startswith("block: 4 operations in 2 steps")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"

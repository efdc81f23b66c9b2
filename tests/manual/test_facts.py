"""What the pages say of the code, against the code."""

import re

from harness.tasks import ROOT

import kps
from kps import config


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_troubleshooting_quotes_real_messages():
    files = [p for top in ("kps", "ops", "callbacks") for p in (ROOT / top).rglob("*")]
    source = "".join(p.read_text() for p in files if p.suffix in (".py", ".cc", ".h"))
    source = re.sub(r"""["']\s*\n\s*f?["']""", "", source)  # Literals that run over lines.
    quoted = re.findall(r"^\| `(.*?)` \|", page("troubleshooting"), re.MULTILINE)
    assert len(quoted) > 30
    assert [q for q in quoted if not all(words in source for words in q.split(" … "))] == []


def test_reference_has_every_public_name_and_setting():
    names = set(kps.__all__) - set(modules := ("callbacks", "compression", "layers"))
    names |= {f"{module}.{name}" for module in modules for name in getattr(kps, module).__all__}
    assert set(re.findall(r"^::: kps\.(.*)", page("reference"), re.MULTILINE)) == names
    settings = set(re.findall(r"^\| `KPS_(\w+)`", page("settings"), re.MULTILINE))
    assert settings == {name.upper() for name in vars(config.Settings())}


def test_links_of_the_readme_lead_somewhere():
    """MkDocs checks those within the site."""
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert targets and [each for each in targets if not (ROOT / each).exists()] == []


def test_contents_list_every_example():
    listed = set(re.findall(r"`(\w+\.(?:py|ipynb))`", page("index")))
    assert listed == {path.name for path in (ROOT / "examples").glob("*.*")}

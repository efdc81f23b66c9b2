"""The programs in the manual's pages."""

import json
import re

from harness.tasks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Those of the last release must keep working, however the pages have changed since.
RELEASED = ROOT / "tests" / "data" / "release-8f97f30" / "programs.json"


def programs(needs=lambda imports: True):
    """By name. A block that begins with `import` is one, and those after it continue it."""
    found = {}
    for page in PAGES:
        text, names = page.read_text(), []
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            if block.startswith("import"):
                names.append(f"{page.stem}-{len(names) + 1}")
            found[names[-1]] = found.get(names[-1], "") + block
    released = json.loads(RELEASED.read_text()).items()
    found |= {f"released-{name}": code for name, code in released if code not in found.values()}
    return {name: code for name, code in found.items() if needs(imports_of(code))}


def imports_of(code):
    return set(re.findall(r"^(?:import|from) ([\w.]+)", code, re.MULTILINE))


def run(site, folder, code, command, **env):
    """On two workers, if it is a program for them. Returns the output of each process."""
    (folder / "train.py").write_text(code)
    if re.search(
        r"(kps|hvd)\.init\(\)$|kps\.init\(\)  #|^kps\.distribute|^import kps\.torch",
        code,
        re.MULTILINE,
    ):
        tasks = site.job(site.cluster(worker=2), command, cwd=folder, **env).values()
    else:
        tasks = [site.start(command, folder, **env)]
    outputs = [task.succeeds() for task in tasks]
    assert not re.search("drifted|same data|cannot tell| is off", "".join(outputs)), outputs
    return outputs

import re
from pathlib import Path

import pytest

import torchmc

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: (page, page.read_text(encoding="utf-8"))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def code_blocks(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name][1], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if code_blocks(name)])
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    # The README's example uses the model and loaders that the callback's page builds.
    setting = code_blocks("callback.md")[:1] if name == "README.md" else []
    for block in [*setting, *code_blocks(name)]:
        exec(compile(block, name, "exec"), namespace)
    assert set(namespace) > {"__name__", "__builtins__"}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    page, text = PAGES[name]
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architectures_picture_is_the_folder_tree():
    picture = re.findall(r"```text\n(.*?)```", PAGES["architecture.md"][1], re.DOTALL)[0]
    packages = [
        *ROOT.glob("torchmc/**/__init__.py"),
        *ROOT.glob("lightning_modules/**/__init__.py"),
    ]
    modules = [path.name for path in ROOT.glob("torchmc/[a-z]*.py")]
    drawn = re.findall(r"\w+(?:/|\.py)", picture)
    assert sorted(drawn) == sorted([f"{path.parent.name}/" for path in packages] + modules)


def test_every_page_and_public_name_is_listed():
    assert [name for name in PAGES if f"docs/{name}" not in PAGES["README.md"][1]] == ["README.md"]
    names = [*torchmc.__all__, *torchmc.functional.__all__]
    assert [name for name in names if f"`{name}" not in PAGES["api.md"][1]] == []

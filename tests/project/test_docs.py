import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_knob_table_is_current():
    table = subprocess.check_output([sys.executable, ROOT / "docs" / "knob_table.py"], text=True)
    assert table in (ROOT / "docs" / "knobs.md").read_text(), "paste in docs/knob_table.py's output"


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert set(ROOT.glob("docs/*.md")) <= set(links)
    assert [link for link in links if not link.exists()] == []

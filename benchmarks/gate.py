"""Does a script's imports, waits for its turn, then runs it: `python gate.py TURN SCRIPT ...`.

Imports take longer than a short run, so the benchmark does them all at once, before any timing.
"""

import ast
import runpy
import sys
import time
from pathlib import Path

turn, script = Path(sys.argv[1]), sys.argv[2]
tree = ast.parse(Path(script).read_text())
tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
exec(compile(tree, script, "exec"), {})
turn.with_suffix(".ready").touch()
while not turn.exists():
    time.sleep(0.05)
sys.argv = sys.argv[2:]
runpy.run_path(script, run_name="__main__")

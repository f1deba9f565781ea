"""`in_turn.py SCRIPT ARGUMENTS...` does the script's imports, waits for its turn, and then runs it.

See `calibration/runner.py` for the turns.
"""

import ast
import sys
import types
from pathlib import Path

import torch._dynamo  # noqa: F401  The first optimizer would import it, which takes seconds.

del sys.argv[0]
script = Path(sys.argv[0])
sys.path[0] = str(script.parent)
main = sys.modules["__main__"] = types.ModuleType("__main__")
main.__file__ = str(script)
tree = ast.parse(script.read_bytes())
imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
exec(compile(ast.Module(imports, type_ignores=[]), script, "exec"), {})
input()
exec(compile(tree, script, "exec"), vars(main))

"""The driver: it checks a job, starts the workers and runs the training loop."""

import importlib
import os
import sys

# `python -m` puts the working folder first on the path, and it may have packages of these names, as verl's checkout
# has. So the ones beside this package are imported first.
sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
for _name in ("conf", "recipe", "workers"):
    importlib.import_module(_name)
del sys.path[0]

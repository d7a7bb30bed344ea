"""`kvskim exec` puts this on PYTHONPATH, so every Python must be able to run it, however old."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036 - the oldest that llama-cpp-python runs on
    import kvskim_finder

    sys.meta_path.insert(0, kvskim_finder.BindingsFinder())

# Then the module of this name that we have hidden, if there is one.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
own = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    sys.modules[__name__] = own
    if __name__ not in str(error):
        raise

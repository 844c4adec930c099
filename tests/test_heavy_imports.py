import subprocess
import sys

SCRIPT = """
import gc, weakref
from tandem.system.heavy_imports import heavy_imports

class Cycle:
    pass

try:
    with heavy_imports():
        assert not gc.isenabled()
        cycle = Cycle()
        cycle.itself, alive = cycle, weakref.ref(cycle)
        import colorsys
        raise ImportError
except ImportError:
    del cycle
gc.collect()
assert gc.isenabled() and alive() is None

gc.disable()
with heavy_imports():
    pass
assert not gc.isenabled()

gc.freeze()
with heavy_imports():
    import graphlib
assert gc.get_freeze_count()

gc.get_freeze_count = None  # it walks over every frozen object, which is wasted where nothing was imported
with heavy_imports():
    import graphlib
"""


def test_the_collector_is_left_as_it_was():
    assert subprocess.run([sys.executable, "-c", SCRIPT]).returncode == 0

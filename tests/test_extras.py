"""A library that is missing is named, with the extra that has it."""

from tests.helpers import run_python

SCRIPT = """
import importlib, sys
for name in sys.argv[1:]:
    sys.modules[name] = None
for part in ("gym", "pettingzoo", "ray", "report", "sb3", "torchrl"):
    try:
        importlib.import_module(f"diskreplay.{part}")
    except ModuleNotFoundError as error:
        assert f"diskreplay[{part}]" in str(error) and f"pip install '.[{part}]'" in str(error)
        assert error.name.split(".")[0] in sys.argv
        print(part)
"""


def test_each_integration_names_its_extra():
    absent = ["gymnasium", "pettingzoo", "ray", "jinja2", "PIL", "tensordict", "torch"]
    named = run_python("-c", SCRIPT, *absent).split()
    assert named == ["gym", "pettingzoo", "ray", "report", "sb3", "torchrl"]

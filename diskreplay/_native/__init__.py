"""Every compiled loop. Cython builds these modules when the package is installed.

They are Python with C types; the `.pxd` files hold the structs and the inline functions that they
share. Like C, they check an array's dtype but trust its shape. What comes from a file is checked
against its bounds before it is followed.
"""

from importlib.util import find_spec

_built = find_spec(f"{__name__}.gather")
if _built is None or str(_built.origin).endswith(".py"):
    raise ImportError(
        "diskreplay's compiled core is not built for this Python; install the package, as with "
        "`pip install -e .` in its clone, which needs a C compiler"
    )

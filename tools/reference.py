"""Write docs/reference.md from the docstrings: `make reference`.

It reads the source and imports none of it, so the page does not depend on what is installed.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference.md"
PACKAGES = ("", ".gym", ".pettingzoo", ".sb3", ".torchrl", ".ray", ".inspection", ".report")
# Users get these from methods. The package does not export them, so their headings do not name it.
RETURNED = {
    "diskreplay.ray": {
        "ShardWriter": "diskreplay.ray.writer",
        "ShardedView": "diskreplay.ray.views",
        "ShardedLoader": "diskreplay.ray.loader",
    }
}
# What the manual names can never change, so it leaves out the inner API.
INNER = {
    *("Batch.__init__", "Batch.get", "Batch.items", "Batch.update"),
    *("Field.brief", "Field.plain", "Field.stored_like"),
    *("Loader.__init__", "Loader.collate_fn", "View.__init__", "DiskReplayBuffer.sampler"),
    *("ShardWriter.__init__", "ShardedView.__init__", "ShardedLoader.__init__"),
}
# Defaults that the source gives by an inner name.
DEFAULTS = {"QUANTILES": "diskreplay.inspection.formatting"}
Definition = ast.ClassDef | ast.FunctionDef


@cache
def parse(module: str) -> ast.Module:
    path = ROOT / module.replace(".", "/")
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def find(module: str, name: str) -> Definition:
    """The definition of a name, through any imports."""
    for node in ast.walk(parse(module)):
        if isinstance(node, Definition) and node.name == name and node in parse(module).body:
            return node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return find(str(node.module), name)
    raise LookupError(f"{module} has no {name}")


def constant(module: str, name: str) -> Any:
    assignments = [node for node in parse(module).body if isinstance(node, ast.Assign)]
    (value,) = [node.value for node in assignments if ast.unparse(node.targets[0]) == name]
    return ast.literal_eval(value)


def methods(owner: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    found: dict[str, ast.FunctionDef] = {}
    for node in owner.body:
        if isinstance(node, ast.FunctionDef) and f"{owner.name}.{node.name}" not in INNER:
            found.setdefault(node.name, node)  # A property's getter comes before its setter.
    if owner.name == "ReplayBuffer":  # It shares these with `ShardedBuffer`; they are listed once.
        found |= methods(find("diskreplay.buffer", "ViewKinds"))
    return found


def signature(name: str, node: Definition) -> str:
    """How it is called, without annotations. Empty if users do not call it."""
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if "dataclass" in decorators:
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        text = ", ".join(f"{ast.unparse(f.target)}={ast.unparse(f.value)}" for f in fields)
    elif isinstance(node, ast.ClassDef):
        constructor = methods(node).get("__init__")
        return signature(name, constructor) if constructor else ""
    elif "property" in decorators:
        return ""
    else:
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        text = re.sub(r"^self(, )?(/, )?", "", ast.unparse(node.args)).replace("'", '"')
        text = re.sub(r"(?<==)[A-Z_]{2,}\b", lambda m: str(constant(DEFAULTS[m[0]], m[0])), text)
    return f"`{name}({text})`"


def docstring(node: Definition) -> str:
    """As Markdown: each section, such as `Args:`, gets a title, and its entries become a list."""
    text = ast.get_docstring(node)
    if not text:
        raise ValueError(f"{node.name} is public, and has no docstring")
    text = re.sub(r"\n {8,}", " ", text)
    text = re.sub(r"^Returns:\n +", "**Returns** ", text, flags=re.M)
    text = re.sub(r"^Args:$", "", text, flags=re.M)
    text = re.sub(r"^(Attributes|Raises):$", r"**\1**\n", text, flags=re.M)
    text = re.sub(r"^    (\*{0,2}\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"^ +", "", text, flags=re.M))


def entry(prefix: str, node: Definition) -> Iterator[str]:
    yield from (f"### {prefix}{node.name}", signature(node.name, node), docstring(node))
    for name, method in methods(node).items() if isinstance(node, ast.ClassDef) else ():
        if not name.startswith("_"):
            yield from (f"#### {node.name}.{name}", signature(name, method), docstring(method))


def section(package: str) -> Iterator[str]:
    nodes = [find(package, name) for name in constant(package, "__all__")]
    errors = [node for node in nodes if node.name.endswith("Error")]
    # The classes that users meet first come first.
    nodes.sort(key=lambda node: node.name not in ("ReplayBuffer", "View"))
    yield from (f"## {package}", docstring(parse(package)))
    for node in nodes:
        if node not in errors:
            yield from entry(f"{package}.".removeprefix("diskreplay."), node)
    for name, module in RETURNED.get(package, {}).items():
        yield from entry("", find(module, name))
    if errors:
        rows = ["| Error | Derives from | Meaning |", "|---|---|---|"]
        for error in errors:
            bases = ", ".join(f"`{ast.unparse(base)}`" for base in error.bases)
            rows.append(f"| `{error.name}` | {bases} | {docstring(error)} |")
        yield from ("### Errors", "\n".join(rows))


def page() -> str:
    packages = [f"diskreplay{name}" for name in PACKAGES]
    blocks = [
        "# API reference",
        "<!-- Made from the docstrings by `make reference`. Edit those, not this page. -->",
        "[Using a store](using.md#terms) defines the terms. In shapes, `B` is the batch size and "
        "`T` the number of steps.",
        " · ".join(f"[{name}](#{name.replace('.', '')})" for name in packages),
        *(block for package in packages for block in section(package)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

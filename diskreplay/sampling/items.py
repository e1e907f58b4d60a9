"""For one view of one store: which steps of which fields make each value of an item."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray, RaggedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.roles import FLAGS
from diskreplay.fields.schema import Schema
from diskreplay.fields.tree import Tree, is_under
from diskreplay.sampling.item_spec import AT_ITEM, AT_LAST, ItemSpec, Rule, Steps
from diskreplay.storage.log import Label

_NEXT = re.compile(r"^next_|(^|/)next/")
_OF_GROUP = re.compile(r"next_[^/]+/")


class Output(NamedTuple):
    """One value of an item."""

    codec: Codec
    steps: Steps
    final: Codec | None = None
    """What gives the step past the last row: a `next_X`, or `codec` itself in the follower."""


class ItemSchema:
    """An `ItemSpec` applied to a schema: an item's values by flat name, and how they nest."""

    def __init__(
        self, schema: Schema, spec: ItemSpec, labels: Mapping[str, Label] | None = None
    ) -> None:
        """With the store's `labels`, a key that is no field is a label, perhaps yet to come."""
        self.schema, self.spec = schema, spec
        self.labels: dict[str, int | None] = {}
        """The labels that are read, each with its kind if the store had it by then."""
        roles, has_returns = schema.roles, spec.gamma is not None
        self.follows = has_returns and bool(roles["obs"]) and not roles["next_obs"]
        """Whether `next_obs` is the following row's `obs`."""
        self.rule = Rule(followers=1, or_terminated=True) if self.follows else spec.rule
        self.tree: Tree = schema.tree
        self.twins = dict(schema.successors)
        """The `next_X` of each `X` that has one, stored or not."""
        if has_returns:
            self._check_roles()
        if spec.every:
            self.outputs = self._alike(spec.every)
        else:
            self.outputs = self._windowed() if spec.windows else self._single_steps()
        self._all_names = list(self.outputs)
        if spec.keys is not None:
            self._keep(spec.keys, labels)
        if spec.packed and not spec.sizes:
            self._check_packing()

    def _check_roles(self) -> None:
        schema = self.schema
        rewards = [schema.codecs[name] for name in schema.roles["reward"]]
        if not rewards or not schema.endings.codecs:
            lacking = "an end flag (terminated, truncated or done)" if rewards else "a reward"
            raise SchemaError(
                f"transitions need {lacking}, and the store has {list(schema.codecs)}; "
                "other names can be given as roles={...} when a store is made"
            )
        if {"steps_to_next_obs", "gamma"} <= schema.codecs.keys():
            raise SchemaError(
                "TorchRL's MultiStep has made transitions of these rows already; read them as "
                "they are, with steps() or sample(), and discount by their field 'gamma'"
            )
        for codec in rewards:
            if not isinstance(codec, FixedArray) or codec.field.compress or codec.dtype.kind == "c":
                raise SchemaError(f"the reward {codec.name!r} is not real numbers of one shape")

    def _alike(self, steps: Steps) -> dict[str, Output]:
        schema = self.schema
        outputs = {name: Output(codec, steps) for name, codec in schema.codecs.items()}
        if self.spec.bootstrap:
            names = schema.roles["obs"]
            if not names or not all(name in schema.successors for name in names):
                raise SchemaError("bootstrap=True needs obs and a next_obs of the same form")
            for name in names:
                later = schema.codecs[schema.successors[name]]
                outputs[name] = Output(schema.codecs[name], steps._replace(offsets=(0, 1)), later)
        return outputs

    def _windowed(self) -> dict[str, Output]:
        codecs, steps = self.schema.codecs, dict[str, Steps]()
        for prefix, own in sorted(self.spec.windows, key=lambda window: len(window[0])):
            if not (names := self.schema.roles.under(prefix)):
                raise SchemaError(f"offsets names {prefix!r}, but the fields are {list(codecs)}")
            steps |= dict.fromkeys(names, own)
        return {name: Output(codec, steps.get(name, Steps())) for name, codec in codecs.items()}

    def _single_steps(self) -> dict[str, Output]:
        codecs, depths, late = self.schema.codecs, self._depths(), self._after_the_step()
        outputs = {}
        for name, codec in codecs.items():
            anchor = AT_LAST if name in late else AT_ITEM
            outputs[name] = Output(codec, self._stacked(anchor, 0, depths.get(name, 1)))
        if self.follows:
            self.twins |= self._add_next_obs()
        for name, later in self.twins.items():
            if name in depths or later not in depths:
                steps = self._stacked(AT_LAST, 1, depths.get(name, 1))
                outputs[later] = Output(codecs[name], steps, codecs.get(later, codecs[name]))
        return outputs

    def _after_the_step(self) -> set[str]:
        """The fields that a transition takes from the last row that it uses."""
        schema, roles = self.schema, self.schema.roles
        late = {*roles["next_obs"], *schema.successors.values()}
        late.update(name for role in FLAGS for name in roles[role])
        late.update(name for name in schema.codecs if _NEXT.search(name))
        # A TorchRL step's own flag, where its agents' flags have the role.
        late.update(role for role in FLAGS if any(map(_OF_GROUP.match, roles[role])))
        # A group of another name is of the next step as far as it mirrors the row's own fields.
        if group := roles.names.get("next_obs", "").rpartition("/")[0]:
            late.update(n for n in roles.under(group) if n[len(group) + 1 :] in schema.codecs)
        return late - {*roles["obs"], *roles["action"]}

    def _stacked(self, anchor: int, newest: int, depth: int) -> Steps:
        if depth == 1:
            return Steps((newest,), anchor)
        return Steps(range(newest + 1 - depth, newest + 1), anchor, True, self.spec.repeat)

    def _depths(self) -> dict[str, int]:
        """How deep each field is stacked. A `next_X` follows its `X`."""
        schema, roles, stack = self.schema, self.schema.roles, self.spec.stack
        if stack == 1:
            return {}
        named = [(roles.names.get("obs", "obs"), stack)] if isinstance(stack, int) else stack
        depths: dict[str, int] = {}
        for prefix, depth in sorted(named, key=lambda item: len(item[0])):
            if not roles.under(prefix):
                raise SchemaError(
                    f"there is no field {prefix!r} to stack; name one of {list(schema.codecs)} "
                    "as in stack={name: 4}"
                )
            depths |= dict.fromkeys(roles.under(prefix), depth)
        depths = {name: depth for name, depth in depths.items() if depth > 1}
        for name in depths.keys() & roles["obs"]:
            later = roles.names.get("next_obs", "") + roles.part("obs", name)
            if later in schema.codecs and name not in schema.successors:
                raise SchemaError(f"{name!r} and {later!r} differ in form, so they cannot stack")
        if self.spec.n_step > 1 and depths.keys() & roles["reward"]:
            raise SchemaError("a reward that is summed over n_step rows cannot be stacked too")
        return depths

    def _add_next_obs(self) -> dict[str, str]:
        """Give the tree a `next_obs` like its `obs`, and return the new name of each leaf."""
        roles = self.schema.roles
        later = roles.names.get("next_obs", "")
        if not later or roles.under(later):
            raise SchemaError(f"transitions cannot add {later!r}: that name has another role")
        names = {name: later + roles.part("obs", name) for name in roles["obs"]}
        self.tree = trees.with_twin(self.tree, roles.names["obs"], later)
        return names

    def _keep(self, keys: tuple[str, ...], labels: Mapping[str, Label] | None) -> None:
        if self.spec.sizes:
            sized = [name for name, output in self.outputs.items() if output.codec.size_places()]
            if keys[0] not in sized:
                raise SchemaError(
                    f"{keys[0]!r} has no sizes: only a ragged field or a graph with nodes does, "
                    f"and the store has {sized}"
                )
            self.tree = {keys[0]: keys[0]}
        for key in dict.fromkeys(keys):
            if not any(is_under(name, key) for name in self.outputs):
                if labels is None:
                    raise self.no_such(key)
                self.labels[key] = labels[key].kind if key in labels else None
        kept = [name for name in self.outputs if any(is_under(name, key) for key in keys)]
        self.outputs = {name: self.outputs[name] for name in kept}
        tree = trees.prune(self.tree, self.outputs)
        assert isinstance(tree, dict)
        self.tree = tree | {name: name for name in self.labels}

    def no_such(self, key: str, labels: Collection[str] = ()) -> SchemaError:
        return SchemaError(
            f"there is no field {key!r}; the view has {self._all_names}"
            + f", and the labels {list(labels)}" * bool(labels)
            + ". If it is a label, some episode must have it first" * (key in self.labels)
        )

    def _check_packing(self) -> None:
        for name, (codec, _, _) in self.outputs.items():
            if isinstance(codec, RaggedArray) and codec.axes != [0]:
                raise SchemaError(
                    f"packed() joins values whose first axis alone varies, but {name!r} has shape "
                    f"{codec.shape}; leave it out with keys=, or read it padded"
                )


def check_agreement(first: ItemSchema, other: ItemSchema, index: int, other_index: int) -> None:
    """Raise unless two views of a mix, at these indices, give items of one form."""

    def refuse(reason: str) -> SchemaError:
        return SchemaError(f"views {index} and {other_index} cannot be mixed: {reason}")

    if first.spec.shape() != other.spec.shape():
        raise refuse(
            f"their items differ, since one is {first.spec.describe()} and the other "
            f"{other.spec.describe()}; make both with the same call"
        )
    if odd := sorted(first.outputs.keys() ^ other.outputs.keys()):
        raise refuse(f"only one has the fields {odd}; choose those they share with keys=")
    if odd := sorted({*first.labels} ^ {*other.labels}):
        raise refuse(f"only one has the labels {odd}; choose those they share with keys=")
    if odd := [n for n, kind in first.labels.items() if len({kind, other.labels[n]} - {None}) > 1]:
        raise refuse(f"label {odd[0]!r} holds values of different types")
    forms = [(n, first.outputs[n].codec, other.outputs[n].codec) for n in first.outputs]
    if first.spec.gamma is not None:
        if first.schema.roles["reward"] != other.schema.roles["reward"]:
            raise refuse(f"only one has the reward {first.schema.roles['reward']}")
        codecs = first.schema.codecs, other.schema.codecs
        forms += [(n, codecs[0][n], codecs[1][n]) for n in first.schema.roles["reward"]]
    for name, one, two in forms:
        if one.form() != two.form():
            if one.kind == two.kind == "graph":
                raise refuse(f"the graphs of field {name!r} have different attributes")
            raise refuse(f"field {name!r} is {one.field} in one and {two.field} in the other")
    for name, output in first.outputs.items():
        if output.steps != other.outputs[name].steps:
            raise refuse(f"field {name!r} is not stacked alike, or has another role")

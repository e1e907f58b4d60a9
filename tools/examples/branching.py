"""Learn to branch: store strong branching's choices in SCIP, then train a GNN to imitate them.

    python -m tools.examples.branching STORE [--problem FILE.mps]

Without a problem file it generates set-cover instances. A store that exists is resumed.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyscipopt as scip
import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter, to_dense_batch

from diskreplay import ReplayBuffer


class Sample(Data):
    """A node's LP as a graph of constraints and variables, with the variable to branch on."""

    def __init__(self, constraints, variables, edge_index, edge_attr, candidates, choice):
        super().__init__(edge_index=edge_index, edge_attr=edge_attr)
        self.constraints, self.variables = constraints, variables
        self.candidates, self.choice = candidates, choice
        if candidates is not None:  # PyG makes its batches by passing None for everything.
            self.nb_candidates = len(candidates)
            self.num_nodes = len(constraints) + len(variables)

    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[len(self.constraints)], [len(self.variables)]])
        if key == "candidates":
            return len(self.variables)
        return super().__inc__(key, value, *args, **kwargs)


def set_cover(rows: int, columns: int, seed: int, density: float = 0.05) -> scip.Model:
    random, model = np.random.default_rng(seed), scip.Model()
    sets = [model.addVar(vtype="B", obj=cost) for cost in random.integers(1, 101, columns).tolist()]
    for _ in range(rows):
        members = random.choice(columns, max(2, random.binomial(columns, density)), replace=False)
        model.addCons(scip.quicksum(sets[member] for member in members) >= 1)
    return model


def read_problem(path: Path) -> scip.Model:
    model = scip.Model()
    model.hideOutput()
    model.readProblem(str(path))
    return model


def _features(rows: list[list[float | None]]) -> torch.Tensor:
    """What depends on an incumbent is None until there is one."""
    return torch.from_numpy(np.nan_to_num(np.array(rows, np.float32)))


class Expert(scip.Branchrule):
    """Strong branching among the most fractional variables, which reports each choice."""

    def __init__(self, report: Callable[[Sample], bool], candidates: int):
        self.report, self.candidates = report, candidates

    def branchexeclp(self, allowaddcons):
        model = self.model
        variables, _, fractions, *_ = model.getLPBranchCands()
        order = np.argsort(np.abs(np.array(fractions) - 0.5), kind="stable")
        candidates = [variables[index] for index in sorted(order[: self.candidates])]
        columns, edges, rows, _ = model.getBipartiteGraphRepresentation()
        edges = np.array(edges)
        choice = self._strongest(candidates) if len(candidates) > 1 else 0
        sample = Sample(
            _features(rows),
            _features(columns),
            torch.tensor(edges[:, [1, 0]].T, dtype=torch.int64),
            torch.tensor(edges[:, 2:], dtype=torch.float32),
            torch.tensor([variable.getCol().getLPPos() for variable in candidates]),
            torch.tensor(choice),
        )
        if not self.report(sample):
            model.interruptSolve()
        model.branchVar(candidates[choice])
        return {"result": scip.SCIP_RESULT.BRANCHED}

    def _strongest(self, candidates: list[scip.Variable]) -> int:
        bound = self.model.getLPObjVal()
        self.model.startStrongbranch()
        bounds = [self.model.getVarStrongbranch(v, 50, idempotent=True)[:2] for v in candidates]
        self.model.endStrongbranch()
        return int(np.maximum(np.array(bounds) - bound, 1e-6).prod(axis=1).argmax())


def solve(model: scip.Model, report: Callable[[Sample], bool], candidates: int, seed: int) -> None:
    """Branch and bound, until the problem is solved or `report` answers false."""
    model.hideOutput()
    model.setPresolve(scip.SCIP_PARAMSETTING.OFF)
    model.setSeparating(scip.SCIP_PARAMSETTING.OFF)
    model.setHeuristics(scip.SCIP_PARAMSETTING.OFF)
    model.setParam("randomization/permutationseed", seed)
    model.includeBranchrule(Expert(report, candidates), "expert", "", 10**6, -1, 1.0)
    model.optimize()


def collect(
    buffer: ReplayBuffer, models: Iterator[scip.Model], count: int, candidates: int
) -> None:
    """Fill the buffer to `count` samples. Each search is an episode."""

    def report(sample: Sample) -> bool:
        buffer.add(state=sample)
        return len(buffer) < count

    barren = 0
    while (before := len(buffer)) < count:
        solve(next(models), report, candidates, seed=before)
        buffer.end_episode()
        barren = barren + 1 if len(buffer) == before else 0
        if barren == 50:
            raise SystemExit("these problems are solved without branching")


def _layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def _squashed(features: torch.Tensor) -> torch.Tensor:
    return features.sign() * features.abs().log1p()


class Policy(nn.Module):
    """Passes messages from variables to constraints and back, then scores the candidates."""

    def __init__(self, constraint_features: int, variable_features: int, width: int = 32):
        super().__init__()
        self.constraints = _layers(constraint_features, width, width)
        self.variables = _layers(variable_features, width, width)
        self.update = _layers(2 * width, width, width)
        self.score = _layers(2 * width, width, 1)

    def forward(self, graphs: Batch) -> torch.Tensor:
        (row, column), weight = graphs.edge_index, _squashed(graphs.edge_attr)
        constraints = self.constraints(_squashed(graphs.constraints))
        variables = self.variables(_squashed(graphs.variables))
        heard = scatter(weight * variables[column], row, 0, len(constraints), "mean")
        constraints = self.update(torch.cat([constraints, heard], dim=1))
        heard = scatter(weight * constraints[row], column, 0, len(variables), "mean")
        scores = self.score(torch.cat([variables, heard], dim=1)[graphs.candidates])
        return to_dense_batch(scores[:, 0], graphs.candidates_batch, -torch.inf)[0]


def train(buffer: ReplayBuffer, epochs: int, nodes: int, device: str) -> list[float]:
    """The mean loss of each epoch. A batch has as many samples as fit in `nodes`."""
    torch.manual_seed(0)
    first = buffer[0]["state"]
    policy = Policy(first.constraints.shape[1], first.variables.shape[1]).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    loader, losses = buffer.loader(256, budget={"state": nodes}, device=device), []
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            graphs = batch["state"].follow_batch("candidates")
            loss = nn.functional.cross_entropy(policy(graphs), graphs.choice)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * graphs.num_graphs
        losses.append(total / len(buffer))
        print(f"epoch {epoch + 1}: loss {losses[-1]:.4f}", flush=True)
    return losses


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", type=Path)
    parser.add_argument("--problem", type=Path, help="an MPS or LP file")
    parser.add_argument("--size", type=int, nargs=2, default=[300, 400], metavar=("ROWS", "SETS"))
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--candidates", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--nodes", type=int, default=10_000, help="the most in a batch")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)
    with ReplayBuffer(arguments.store, seed=0) as buffer:
        models = (
            read_problem(arguments.problem)
            if arguments.problem
            else set_cover(*arguments.size, seed)
            for seed in itertools.count(len(buffer))
        )
        collect(buffer, models, arguments.samples, arguments.candidates)
        print(f"{len(buffer)} samples from {len(buffer.episodes())} searches")
        return train(buffer, arguments.epochs, arguments.nodes, arguments.device)


if __name__ == "__main__":
    main()

import json

from diskreplay import inspection
from tests.helpers import run_python
from tests.inspection.graph_stores import with_graphs


def test_graph_sizes_and_attributes_are_measured(tmp_path):
    found = inspection.stats(with_graphs(tmp_path))
    ranges = {
        name: [(sizes[what]["min"], sizes[what]["max"]) for what in ("nodes", "edges")]
        for name, sizes in found["graphs"].items()
    }
    assert ranges == {
        "plain": [(2, 11), (2, 11)],
        "bipartite": [(9, 27), (2, 11)],
        "hetero": [(5, 23), (2, 11)],
    }
    assert found["fields"]["plain.k"]["mean"] == 6.5
    assert found["fields"]["plain.x"]["mean"] == sum(n * n for n in range(2, 12)) / 65
    assert inspection.info(tmp_path)["fields"]["hetero"]["raw_bytes"] == 65 * (4 + 4 + 16) + 40
    assert inspection.check(tmp_path) == []


def test_faults_in_graphs_are_found_without_torch(tmp_path):
    script = """
import json, sys
from diskreplay import inspection
path = sys.argv[1]
inspection.stats(path)
inspection.salvage(path, path + "-copy")
print(json.dumps(inspection.check(path + "-copy")))
assert "torch" not in sys.modules
"""
    found = json.loads(run_python("-c", script, with_graphs(tmp_path / "s", faulty=True)))
    assert {(fault["kind"], fault["field"]): fault["ids"] for fault in found} == {
        ("graph_index", "plain.edge_index"): [1, 3],
        ("non_finite", "plain.x"): [2],
        ("graph_index", "bipartite.edge_index"): [4],
        ("graph_index", "bipartite.candidates"): [5],
        ("graph_index", "hetero.user__buys__item.edge_index"): [6],
    }

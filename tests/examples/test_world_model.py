import re

from tools.examples import world_model


def test_it_predicts_better_from_the_latents_that_it_wrote_back(capsys):
    losses = []
    for flag in ("--write-back", "--no-write-back"):
        world_model.main(["--steps", "125", flag])
        printed = capsys.readouterr().out
        assert "8000 sequences, and missed 0" in printed
        losses.append(float(re.search(r"([\d.]+) at last", printed)[1]))
    assert losses[0] < 0.75 * losses[1]

import json
import shlex
from pathlib import Path

import pytest
from pages import examples

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"
IMAGES = {"train": 24, "valid": 8}


@pytest.mark.slow
def test_the_tutorial_ends_in_a_verified_lava_network(command, shared, tmp_path):
    pytest.importorskip("transformers")
    for split, count in IMAGES.items():
        source, folder = shared / "data/aquarium" / split, tmp_path / "aquarium" / split
        labels = json.loads((source / "_annotations.coco.json").read_text())
        labels["images"] = labels["images"][:count]
        labels["annotations"] = [
            each for each in labels["annotations"] if each["image_id"] in {image["id"] for image in labels["images"]}
        ]
        folder.mkdir(parents=True)
        (folder / "_annotations.coco.json").write_text(json.dumps(labels))
        for image in labels["images"]:
            (folder / image["file_name"]).write_bytes((source / image["file_name"]).read_bytes())

    (tmp_path / "hcompile.toml").write_text("[train]\nviews = 2\nsteps = 200\n")
    lines = "".join(examples(TUTORIAL, "sh")).splitlines()
    assert len(lines) == 3
    for line in lines:
        program, *arguments = shlex.split(line.replace("--grid 32", "--grid 12"))
        status, output, complaint = command(*arguments)
        assert (program, status) == ("hcompile", 0), (line, output, complaint)

    report = json.loads((tmp_path / "parity/report.json").read_text())
    assert report["images"] == IMAGES["valid"] and report["mismatches"] == {"spiking": 0}
    assert report["heads"]["spiking"]["mAP"] == report["heads"]["integer"]["mAP"] > 0
    assert report["verdict"] != "fail" and "jellyfish" in json.loads((tmp_path / "network/classes.json").read_text())
    page = (tmp_path / "parity/report.html").read_text()
    assert "data:image/jpeg" in page and "spiking" in page

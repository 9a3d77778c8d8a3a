import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HEADER = "model,family,h,w,cin,cout,groups,kh,kw,sh,sw,dh,dw,pt,pb,pl,pr,ceil_mode,count_include_pad"
ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_every_pass_is_checked_and_recorded(tmp_path):
    layers, output = tmp_path / "layers.csv", tmp_path / "results.json"
    rows = ["net,depthwise,6,7,4,8,4,3,3,2,2,1,1,0,1,1,1,0", "net,maxpool,6,7,4,4,4,3,3,2,2,1,1,0,0,0,0,1"]
    rows.append("net,avgpool,6,7,4,4,4,3,3,2,2,1,1,1,1,1,1,0,0")
    layers.write_text("\n".join([HEADER, *rows]))
    options = ["--layout", "nhwc", "--batch", "2", "--seconds", "0.001", "--json", output, "--peers"]
    command = [sys.executable, "-m", "benchmarks.scoreboard", layers, *options]
    subprocess.run(command, cwd=ROOT, check=True)
    cases = json.loads(output.read_text())["cases"]
    assert [case["direction"] for case in cases] == [
        "forward",
        "input",
        "filter",
        "forward",
        "input",
        "forward",
        "input",
    ]
    assert [(list(case["microseconds"]), case["failures"]) for case in cases] == [(["ours"], {})] * 7


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_the_baseline_runs_from_its_own_checkout_and_is_no_peer(tmp_path):
    layers, output = tmp_path / "layers.csv", tmp_path / "results.json"
    layers.write_text(f"{HEADER}\nnet,maxpool,6,7,4,4,4,3,3,2,2,1,1,0,0,0,0,1")
    (tmp_path / "tvmconv").symlink_to(ROOT / "tvmconv")
    options = ["--layout", "nhwc", "--pass", "forward", "--batch", "1", "--seconds", "0.001", "--json", output]
    command = [sys.executable, "-m", "benchmarks.scoreboard", layers, *options, "--baseline", tmp_path, "--peers"]
    subprocess.run(command, cwd=ROOT, check=True)
    document = json.loads(output.read_text())
    assert document["libraries"]["baseline"].endswith(str(tmp_path / "tvmconv"))
    [case] = document["cases"]
    assert case["fastest_peer"] is None
    assert case["baseline_ratio"] == pytest.approx(case["microseconds"]["baseline"] / case["microseconds"]["ours"])


def test_the_modules_that_peers_share_do_not_import_tvmconv():
    script = "import sys, benchmarks.worker, benchmarks.libraries; sys.exit('tvmconv' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from network_models import invoke_cli

from tvmconv import Conv2d, MaxPool2d, build, reference
from tvmconv.layers import read_layers

BLOCK = """[block]
op = "conv2d"
input = [1, 6, 6, 8]
filter = [3, 3, 4, 8]
padding = "same"
"""
POOL_GRADIENT = """[pool]
op = "max_pool2d_grad"
input = [2, 6, 6, 8]
window = 2
indices = true
"""
BLOCK_OP = Conv2d((1, 6, 6, 8), (3, 3, 4, 8), padding="SAME")


@pytest.fixture
def write_layers(tmp_path):
    def write_file(content):
        path = tmp_path / "net.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.mark.parametrize(
    "text",
    [BLOCK, "\ufeff" + BLOCK, BLOCK.replace("\n", "\r\n\r\n"), BLOCK.upper().replace("BLOCK", "block"), BLOCK.strip()],
    ids=["plain", "byte-order mark", "CRLF", "upper case", "no final newline"],
)
def test_encodings_line_endings_and_letter_case(write_layers, text):
    assert read_layers(write_layers(text)) == {"block": BLOCK_OP}


def test_dotted_names(write_layers):
    text = "".join(BLOCK.replace("block", name) for name in ["features", "features.0", "head.1.conv"])
    assert read_layers(write_layers(text)) == dict.fromkeys(["features", "features.0", "head.1.conv"], BLOCK_OP)


def test_a_gradient_gives_its_forward_layer(write_layers):
    assert read_layers(write_layers(BLOCK.replace("conv2d", "conv2d_grad_filter") + POOL_GRADIENT)) == {
        "block": BLOCK_OP.grad_filter(),
        "pool": MaxPool2d((2, 6, 6, 8), 2, return_indices=True).grad_input(),
    }


def test_the_example_file():
    layers = read_layers(Path(__file__).parents[2] / "examples/layers.toml")
    assert layers["stem_pool"] == MaxPool2d((1, 112, 112, 64), 3, stride=2, padding=1)


@pytest.mark.parametrize(
    ("content", "expected_words"),
    [
        (BLOCK + "strides = 2", ["[block]", "'strides'", "did you mean 'stride'"]),
        (BLOCK + "window = 2", ["[block]", "'window'", "filter"]),
        (BLOCK + "stride = 0", ["[block]", "stride", "0"]),
        (BLOCK + "stride = 1.5", ["[block]", "stride", "1.5"]),
        (BLOCK + "dilation = {height = 2}", ["[block]", "dilation", "'height'"]),
        (BLOCK + 'bias = "no"', ["[block]", "bias", "'no'"]),
        (POOL_GRADIENT.replace("true", '"yes"'), ["[pool]: indices", "'yes'"]),
        (BLOCK + 'dtype = "int8"', ["[block]", "dtype", "int8"]),
        (BLOCK + "Padding = 1", ["[block]", "'padding'", "twice"]),
        (BLOCK.replace("conv2d", "conv3d"), ["[block]", "op", "'conv3d'", "max_pool2d"]),
        (BLOCK.replace("op =", "#"), ["[block]", "'op' is missing"]),
        (BLOCK.replace("filter =", "#"), ["[block]", "'filter' is missing"]),
        (BLOCK.replace("4, 8", "3, 8"), ["[block]", "filter", "(3, 3, 3, 8)"]),
        (POOL_GRADIENT.replace("true", "3"), ["[pool]", "indices", "3"]),
        (BLOCK.replace('"same"', "same"), ["TOML", "line 5"]),
        (BLOCK.replace("[block]", ""), ["'op'", "[name]"]),
        (BLOCK.replace("[block]", "[[block]]"), ["'block'", "single brackets"]),
        (BLOCK + BLOCK, ["block", "twice"]),
        (BLOCK.encode("utf-16"), ["UTF-8"]),
        ("", ["no layers"]),
    ],
)
@pytest.mark.parametrize("command", ["bench", "show"])
def test_an_error_names_the_file_layer_and_key(write_layers, command, content, expected_words):
    path = write_layers(content)
    result = invoke_cli(command, path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1
    assert [word for word in [str(path), *expected_words] if word not in result.stderr] == []


def test_a_missing_file(tmp_path):
    result = invoke_cli("bench", tmp_path / "absent.toml")
    assert result.exit_code == 2
    assert "absent.toml" in result.stderr


def test_bench_prints_only_json(write_layers):
    command = [sys.executable, "-m", "tvmconv", "bench", write_layers(BLOCK + POOL_GRADIENT), "--json"]
    records = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [(r["name"], r["tuned"], r["correct"]) for r in records] == [("block", False, True), ("pool", False, True)]
    assert records[0]["gflops"] * records[0]["microseconds"] * 1e3 == pytest.approx(2 * 6 * 6 * 8 * 3 * 3 * 4)


def test_bench_checks_its_built_in_layers():
    result = invoke_cli("bench")
    assert result.exit_code == 0
    assert "GFLOP/s" in result.stdout
    assert any("resnext50_grouped" in line and "ok" in line.split() for line in result.stdout.splitlines())


def test_bench_fails_on_a_wrong_result(write_layers, monkeypatch):
    original_conv2d = reference.conv2d
    monkeypatch.setattr(reference, "conv2d", lambda *arrays, **options: original_conv2d(*arrays, **options) + 1)
    result = invoke_cli("bench", write_layers(BLOCK))
    assert result.exit_code == 1
    assert "WRONG" in result.stdout
    assert "[block]" in result.stderr


@pytest.mark.parametrize("command", ["bench", "show"])
def test_names_are_plain_text(write_layers, command):
    assert "[/red]:smile:" in invoke_cli(command, write_layers(BLOCK.replace("block", '"[/red]:smile:"'))).stdout


@pytest.mark.parametrize(("source", "word"), [("tir", "prim_func"), ("LL", "x float>"), ("asm", "fmla")])
def test_show_prints_code_for_another_machine(write_layers, source, word):
    result = invoke_cli("show", write_layers(BLOCK), "--target", "raspberry-pi-4", "--source", source)
    assert "[block] conv2d for cortex-a72" in result.stdout
    assert "default rules" in result.stdout
    assert word in result.stdout


def test_show_and_bench_report_every_stage(write_layers):
    path = write_layers(POOL_GRADIENT.replace("true", "false"))
    configs = build(read_layers(path)["pool"]).configs
    assert len(configs) == 2
    lines = invoke_cli("show", path).stdout.splitlines()
    assert [line.split(": ")[1] for line in lines if "stage" in line] == [config.template for config in configs]
    [record] = json.loads(invoke_cli("bench", path, "--json").stdout)
    assert [stage["config"] for stage in record["stages"]] == list(map(dict, configs))


def test_show_suggests_a_target(write_layers):
    result = invoke_cli("show", write_layers(BLOCK), "--target", "raspbery-pi-4")
    assert result.exit_code == 2
    assert "raspberry-pi-4" in result.stderr


def test_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = invoke_cli("--version")
    assert (result.exit_code, result.stdout) == (0, f"tvmconv {project['version']}\n")


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["tune", "--help"], ["run", "--help"]])
def test_help_and_version_do_not_import_tvm(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tvmconv", *arguments]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = {line.rsplit("|")[-1].strip().split(".")[0] for line in import_log.splitlines()}
    assert "typer" in packages
    assert not packages & {"tvm", "tvm_ffi", "numpy"}


@pytest.mark.parametrize("command", ["bench", "show"])
@pytest.mark.parametrize("suffix", ["", "stride = 0"], ids=["valid", "invalid"])
def test_control_characters_in_a_name_are_escaped(write_layers, command, suffix):
    result = invoke_cli(command, write_layers(BLOCK.replace("block", r'"\u001b]0;\u0007\r\u009b\u202eé"') + suffix))
    assert r"\x1b]0;\x07\r\x9b\u202eé" in result.output
    assert result.output.replace("\n", "").isprintable()


def test_control_characters_in_a_path_are_escaped(tmp_path):
    path = tmp_path / "\x1b]0;\nerror: net.toml"
    path.write_text("")
    first_line, second_line = invoke_cli("show", path).stderr.splitlines()
    assert first_line.endswith(r"\x1b]0;")
    assert second_line.startswith("  error: net.toml")


@pytest.mark.parametrize("command", ["bench", "show", "export"])
@pytest.mark.parametrize("batch", [10**10, 10**30])
def test_an_excessive_batch_is_rejected(write_layers, tmp_path, command, batch):
    options = ["--target", "host", "--out", tmp_path / "out"] if command == "export" else []
    result = invoke_cli(command, write_layers(BLOCK), "--batch", batch, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "batch" in result.stderr
    assert str(batch) in result.stderr

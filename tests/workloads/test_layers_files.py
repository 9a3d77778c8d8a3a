from pathlib import Path

import pytest

from tvmconv.layers import read_layers

EXAMPLE = Path(__file__).parents[2] / "examples" / "layers.toml"


def test_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "layers.toml"
    path.write_text(EXAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_layers(path) == read_layers(EXAMPLE)


def test_a_syntax_error_shows_invisible_characters(tmp_path):
    path = tmp_path / "layers.toml"
    path.write_text('[a]\nop =\N{NO-BREAK SPACE}"conv2d"\n', encoding="utf-8")
    with pytest.raises(ValueError, match=r"line 2.*op =\\xa0"):
        read_layers(path)

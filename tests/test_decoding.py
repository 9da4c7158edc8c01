import pytest

from orchestrator.decoding import printed_pieces


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n", "\r"])
def test_a_long_output_comes_in_whole_lines_wherever_its_blocks_end(end):
    line = "x" * (2**16 - 1)
    content = f"{line}{end}".encode() * 40
    for first in range(16 * (len(line) + len(end)) - 3, 16 * (len(line) + len(end))):
        pieces = list(printed_pieces([content[:first], content[first:]]))
        assert all(piece.endswith("\n") for piece in pieces if piece)
        assert "".join(pieces).split("\n") == [line] * 40 + [""]

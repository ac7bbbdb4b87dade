from shardwright.ir.text import format_ir, parse_ir
from tests.ir.programs import data_parallel
from tests.support.fuzz import fuzz


def test_damaged_text_is_refused_or_read_to_what_prints_again():
    def read(text):
        printed = format_ir(parse_ir(text))
        assert format_ir(parse_ir(printed)) == printed

    assert 0.5 < fuzz(read, data_parallel(3), 200) < 1

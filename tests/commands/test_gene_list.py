import json

import pytest

import cellfeed
from cellfeed._cli.options import read_gene_list
from tests.support import run

GENES = ["CD3E", "MT-CO1", "X1"]
SAVED = {
    "lines": "CD3E\nMT-CO1\n\nX1\nCD3E\n",
    "windows": "\ufeffCD3E\r\nMT-CO1 \r\nX1",
    "quoted": '"CD3E"\n"MT-CO1"\n"X1"\n',
    "header": "Gene symbol\nCD3E\nMT-CO1\nX1\n",
    "empty columns": ",CD3E,\n,MT-CO1,\n,,\n,X1,\n",
    "row": "CD3E,MT-CO1,X1\n",
    "quoted row": '"CD3E", "MT-CO1", "X1",',
    "spaces": "CD3E  MT-CO1 X1\n",
    "tabs": "CD3E\tMT-CO1\tX1",
    "semicolons": "CD3E; MT-CO1; X1",
    "table": "cluster,gene,p\nT,CD3E,0.1\nB,MT-CO1,1e-7\nB,X1,\n",
    "decimal commas": "marker;p\nCD3E;0,1\nMT-CO1;0,2\nX1;1\n",
    "scores": "CD3E,3\nMT-CO1,2\nX1,1\n",
    "write.csv": '"","x"\n"1","CD3E"\n"2","MT-CO1"\n"3","X1"\n',
    "write.csv of some rows": '"","hvg"\n"7","CD3E"\n"2","MT-CO1"\n"30","X1"\n',
    "write.csv with row names": '"","p"\n"CD3E",1\n"MT-CO1",NA\n"X1",2\n',
    "write.table": '"x"\n"1" "CD3E"\n"2" "MT-CO1"\n"3" "X1"\n',
    "pandas": ",0\n0,CD3E\n1,MT-CO1\n2,X1\n",
    "pandas with no header": "0,CD3E\n1,MT-CO1\n2,X1\n",
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "genes.csv").write_bytes(text.encode())
        return read_gene_list(str(tmp_path / "genes.csv"))

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_list_is_read_whole_however_it_was_saved(read, form, capsys):
    assert read(SAVED[form]) == GENES
    assert not capsys.readouterr().err


def test_names_may_be_numbers_or_hold_spaces(read):
    assert read("7157\n916\n") == ["7157", "916"]
    assert read("CD3 TotalSeq\nCD4\n") == ["CD3 TotalSeq", "CD4"]


@pytest.mark.parametrize("text", ["a,b\nc,d\n", "gene_id\tsymbol\na\tb\nc\td\n", "a,Gene Expression\nc,Peaks\n"])
def test_a_column_of_text_that_is_left_out_is_told(read, text, capsys):
    assert read(text) == ["a", "c"]
    assert "several columns" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["a,b,c\nd,e\n", "gene\na,b\n", 'a\n"b\nc\n', "\n", "gene\n"])
def test_what_is_no_list_is_refused_with_the_remedy(read, text):
    with pytest.raises(cellfeed.Error, match=r"genes\.csv.*one on each line"):
        read(text)


def test_audit_counts_every_gene_of_a_row(atlas, tmp_path):
    (tmp_path / "genes").write_text("g00001,NOPE1,NOPE2\n")
    result = run("audit", atlas.address, "--genes", tmp_path / "genes", "--json")
    assert list(json.loads(result.stdout)["gene_coverage"].values()) == pytest.approx([1 / 3] * 3)
    assert "NOPE2" in result.stderr

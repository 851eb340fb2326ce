from tests.helpers import ROOT, python


def test_quickstart():
    output = python(ROOT / "examples/quickstart.py").stdout
    assert "still tied: True" in output
    assert "needs trusted=True" in output
    assert "affects ['model']['embedding'], ['model']['head']" in output


def test_checkpoint_gpt2():
    assert "bit-identical" in python(ROOT / "examples/checkpoint_gpt2.py").stdout


def test_register_transformers():
    output = python(ROOT / "examples/register_transformers.py").stdout
    assert "GPT2LMHeadModel 3" in output
    assert "after:  'The safest way" in output

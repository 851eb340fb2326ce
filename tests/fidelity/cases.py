"""Objects that must come back from an archive exactly as they went in."""

from tests.fidelity import cases_columnar, cases_numpy, cases_pandas, cases_python, cases_torch
from tests.fidelity.corpus import Case

CASES: dict[str, Case] = {
    **cases_numpy.CASES,
    **cases_torch.CASES,
    **cases_pandas.CASES,
    **cases_columnar.CASES,
    **cases_python.CASES,
}

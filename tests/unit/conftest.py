import pytest

from tools.sandbox import CannotRunError, programs


@pytest.fixture(scope="session")
def chart_tools(unavailable):
    try:
        return list(map(programs.find, ("helm", "kubectl", "promtool")))
    except CannotRunError as error:
        return unavailable(str(error))

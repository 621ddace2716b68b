import pytest

from sandbox import CannotRunError, tools


@pytest.fixture(scope="session")
def chart_tools(unavailable):
    try:
        return list(map(tools.find, ("helm", "kubectl", "promtool")))
    except CannotRunError as error:
        return unavailable(str(error))

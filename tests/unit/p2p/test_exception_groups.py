"""An exception group is reduced to one exception only if that hides no defect."""

import pytest

from p2p.errors import ClosedError, P2pError, unwrap_exception_group
from worker.common import command
from worker.common.errors import ClusterError


@pytest.mark.parametrize("error", [P2pError("expected"), KeyError("defect")])
def test_unwrap_raises_single_exception(error):
    error.__cause__ = cause = OSError("cause")
    with pytest.raises(type(error)) as caught, unwrap_exception_group():
        raise ExceptionGroup("outer", [ExceptionGroup("inner", [error])])
    assert caught.value is error and error.__cause__ is cause


def test_unwrap_attaches_concurrent_failures():
    root_cause = ClusterError("root cause")
    with pytest.raises(ClusterError) as caught, unwrap_exception_group():
        raise ExceptionGroup("outer", [root_cause, ExceptionGroup("inner", [ClosedError("second"), OSError("third")])])
    assert caught.value is root_cause
    assert root_cause.__notes__ == ["Concurrent failure: ClosedError('second')", "Concurrent failure: OSError('third')"]


@pytest.mark.parametrize("defect_index", [0, 1])
def test_unwrap_propagates_group_with_defect(defect_index):
    errors = [ClusterError("expected")]
    errors.insert(defect_index, TypeError("defect"))
    group = ExceptionGroup("outer", errors)
    with pytest.raises(ExceptionGroup) as caught, unwrap_exception_group():
        raise group
    assert caught.value is group


def test_command_reports_concurrent_defect():
    group = ExceptionGroup("outer", [ClusterError("expected"), TypeError("defect")])

    def run_app():
        raise group

    with pytest.raises((ExceptionGroup, SystemExit)) as caught:
        command.run_app(run_app)
    assert caught.value is group

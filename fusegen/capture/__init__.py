"""From Dynamo's graph to functional ATen graphs, one for each of forward and backward."""

from fusegen.capture.autograd import trace
from fusegen.capture.support import OpSupport

__all__ = ["OpSupport", "trace"]

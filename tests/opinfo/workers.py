"""Judges cases in worker processes."""

import functools
import logging
import warnings

import torch

from tests import pool
from tests.opinfo import catalog
from tests.opinfo.judge import judge


def _prepare(verbose):
    torch.backends.cudnn.allow_tf32 = False
    if not verbose:
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
    catalog.entries()


def _judge(device, seed, verbose, case, announce):
    return judge(case, device, seed, announce, verbose)


def run_cases(cases, *, device, seed, verbose=False, **limits):
    """Yields a record for each case as it ends."""
    work = functools.partial(_judge, device, seed, verbose), functools.partial(_prepare, verbose)
    return (case._asdict() | outcome for case, outcome in pool.run_cases(cases, *work, device=device, **limits))

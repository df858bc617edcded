"""What the checks of all trainers use.

Each other module in `trainers` has a list `CHECKS` of `Check` objects, and its packages in
`requirements/<module>.txt`. Those in `requirements/<module>.no-deps.txt` are installed without
their dependencies. Both are found by their place, so there is no list to extend.

A module must import with only Feeder's dependencies and torch. It must not quote a trainer's code:
`edit` finds each place by the names that are defined, assigned or called there.
"""

from trainers.shared.check import Check, Run
from trainers.shared.corpora import sentence, write_clip
from trainers.shared.errors import CheckError
from trainers.shared.pages import Page
from trainers.shared.source import edit

__all__ = ["Check", "CheckError", "Page", "Run", "edit", "sentence", "write_clip"]

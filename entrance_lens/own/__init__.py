"""The user's own probes, metrics, claims and tasks: loading them, naming what fails in them, and noticing edits."""

from entrance_lens.own.failures import blaming
from entrance_lens.own.fingerprints import code_fingerprint, fingerprints_held, state_fingerprint
from entrance_lens.own.loading import defined_in_file, file_of, is_in_a_file, own_value, require_plain_name
from entrance_lens.own.source_files import files_fingerprint

__all__ = [
    "blaming",
    "code_fingerprint",
    "defined_in_file",
    "file_of",
    "files_fingerprint",
    "fingerprints_held",
    "is_in_a_file",
    "own_value",
    "require_plain_name",
    "state_fingerprint",
]

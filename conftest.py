"""Check the tensor shapes in signatures while tests run."""

from jaxtyping import install_import_hook

install_import_hook(["entrance_lens.hooks", "entrance_lens.models", "entrance_lens.probes"], "beartype.beartype")

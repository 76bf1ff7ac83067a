"""A study's prompts as OpenAI batch files, for a server such as vLLM's or SGLang's."""

import json
from pathlib import Path
from typing import Any

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.measuring.cases import Case
from entrance_lens.models.checkpoint import refuse_thickets
from entrance_lens.studies.resolve import Resolved

NO_OTHER_RULES = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""A server takes what a request leaves out from the checkpoint's generation config."""
AS_WRITTEN = {
    "return_token_ids": True,
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,  # vLLM's name.
    "no_stop_trim": True,  # SGLang's.
}


def write_requests(resolved: Resolved, folder: Path) -> list[Path]:
    """One file for each checkpoint, named by its label."""
    refuse_thickets(*resolved.sources.values())
    cases = resolved.cases()
    texts = {}
    for label, source in resolved.sources.items():
        path = folder / f"{label}.jsonl"
        texts[path] = "".join(json.dumps(_request(resolved, source.name, case)) + "\n" for case in cases)
        if path.exists() and (not path.is_file() or path.read_bytes() != texts[path].encode()):
            raise InputError(f"{path} holds something else, and is left as it is. Choose another folder.")
    for path, text in texts.items():
        folders.write_text(path, text)
    return list(texts)


def _request(resolved: Resolved, model: str, case: Case) -> dict[str, Any]:
    """The prompt is given as token ids, so that the server applies no template and adds no token."""
    sampling = resolved.sampling
    body = {
        "model": model,
        "prompt": case.prompt.ids,
        "n": resolved.study.samples,
        "max_tokens": sampling.max_new_tokens if resolved.length.is_budget else resolved.length.most,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "stop": case.prompt.stops,
        "stop_token_ids": resolved.codec.end_ids,
    }
    name = case.fingerprint
    return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body | NO_OTHER_RULES | AS_WRITTEN}

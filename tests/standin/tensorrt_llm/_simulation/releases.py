"""How the releases differ. The stand-in acts as the one that `version.py` names."""

from dataclasses import dataclass

from tensorrt_llm.version import __version__


@dataclass(frozen=True)
class Release:
    has_engines: bool = False
    has_cpp_sampler: bool = False
    """Beside it, the PyTorch sampler ignores seeds, penalties, bad words and min_p."""
    has_logprobs_mode: bool = True
    """With it came `logprobs=0`, and the chosen token beside the likeliest."""
    has_model_defaults: bool = True
    has_row_seeds: bool = False
    misplaces_workers: bool = False
    reports_usage: bool = True


_EARLY = {"has_engines": True, "has_cpp_sampler": True, "has_model_defaults": False, "misplaces_workers": True}
RELEASE = {
    "1.2.1": Release(**_EARLY, reports_usage=False, has_logprobs_mode=False),
    "1.3.0rc4": Release(**_EARLY, reports_usage=False),
    "1.3.0rc22": Release(has_cpp_sampler=True),
    "1.3.0rc29": Release(),
    "1.4.0rc1": Release(has_row_seeds=True),
}[__version__]

"""The options that a rollout's calls may have, as its source shows them.

An engine prepares only for the options that it will meet, and refuses before it loads those that it cannot honour.
"""

import ast
from dataclasses import dataclass

from tokenmill.job.sampling import JOB_WIDE_OPTIONS, Sampling
from tokenmill.rollout.source import Source

SAMPLING_OPTIONS = tuple(name for name in Sampling.model_fields if name not in JOB_WIDE_OPTIONS)
_METHODS = ("generate", "score")
_ANNOTATIONS = ("Model", "tokenmill.Model")


@dataclass(frozen=True)
class Usage:
    certain: dict[str, str]
    """The keywords in calls such as `llm.generate(...)`, each with a place where it stands."""
    possible: frozenset[str]
    """Those too that might reach a call, by way of `**options` or `partial`."""
    scores: bool

    @classmethod
    def of(cls, source: Source) -> "Usage":
        nodes, names = list(source.nodes()), _names_of_model(source)
        methods = {node for _, node in nodes if isinstance(node, ast.Attribute) and node.attr in _METHODS}
        of_model = {method for method in methods if ast.unparse(method.value).rpartition(".")[2] in names}
        calls = [(path, node) for path, node in nodes if isinstance(node, ast.Call) and node.func in methods]
        keywords = {keyword.arg for _, call in calls for keyword in call.keywords}
        if None in keywords or of_model.difference(call.func for _, call in calls):
            keywords |= {node.arg for _, node in nodes if isinstance(node, ast.keyword)}
            keywords |= {node.value for _, node in nodes if isinstance(node, ast.Constant) and type(node.value) is str}
        certain = {
            keyword.arg: f"{path}:{keyword.lineno}"
            for path, call in calls
            for keyword in call.keywords
            if keyword.arg and call.func in of_model
        }
        return cls(certain, frozenset(filter(None, keywords)), any(method.attr == "score" for method in of_model))

    def sampling(self, of_job: Sampling) -> Sampling:
        """What the engine is loaded with."""
        columns = {name: name for name in SAMPLING_OPTIONS if name in self.possible}
        return of_job.model_copy(update={"columns": columns, "logprobs": of_job.logprobs or self.scores})


def _names_of_model(source: Source) -> set[str]:
    """The function's second parameter, and any that is annotated as a `Model`."""
    names = set()
    for _, node in source.nodes():
        if isinstance(node, ast.AsyncFunctionDef) and node.name == source.function:
            names |= {parameter.arg for parameter in node.args.args[1:2]}
        elif isinstance(node, ast.arg) and node.annotation and ast.unparse(node.annotation) in _ANNOTATIONS:
            names.add(node.arg)
    return names

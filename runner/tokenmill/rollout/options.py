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
        nodes, names = _nodes_in_use(source), _names_of_model(source)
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
        return (of_job.for_scoring() if self.scores else of_job).model_copy(update={"columns": columns})


def _nodes_in_use(source: Source) -> list[tuple[str, ast.AST]]:
    """Without the async functions that nothing names, such as the other rollouts in the same file."""
    nodes = list(source.nodes())
    named = {source.function, *(getattr(node, key, None) for _, node in nodes for key in ("id", "attr", "value"))}
    named |= {node.name for _, node in nodes if isinstance(node, ast.alias)}
    tops = [top for _, node in nodes if isinstance(node, ast.Module) for top in node.body]
    unused = [
        top for top in tops if isinstance(top, ast.AsyncFunctionDef) and not (top.name in named or top.decorator_list)
    ]
    skipped = {node for top in unused for node in ast.walk(top)}
    return [(path, node) for path, node in nodes if node not in skipped]


def _names_of_model(source: Source) -> set[str]:
    """The function's second parameter, and any that is annotated as a `Model`."""
    names = set()
    for _, node in source.nodes():
        if isinstance(node, ast.AsyncFunctionDef) and node.name == source.function:
            names |= {parameter.arg for parameter in node.args.args[1:2]}
        elif isinstance(node, ast.arg) and node.annotation and ast.unparse(node.annotation) in _ANNOTATIONS:
            names.add(node.arg)
    return names

"""What a job's settings ask of speculation, and whether the checkpoint and the heads can give it."""

from tokenmill.checkpoint.medusa import read_medusa_shape
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models.architectures import has_description, text_config
from tokenmill.executors.builtin.scheduling.layout import MAX_CHAIN_DRAFTS, MAX_TREE_DRAFTS
from tokenmill.executors.builtin.speculation.tree import HeadTree
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine

_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def draft_source(engine: Engine) -> str:
    if engine.speculation != "auto":
        return engine.speculation
    if engine.weights == "random":  # such a model writes loops, which would flatter any drafts
        return "none"
    return "medusa" if engine.medusa_heads else "ngram"


def check_speculation(setup: Setup, vocab_size: int) -> None:
    engine, config = setup.engine, text_config(setup.model.config)
    if (engine.speculation == "medusa" or engine.medusa_choices) and not engine.medusa_heads:
        raise InvalidJob("engine.medusa_heads: Medusa needs it, to name the heads' folder or hub id")
    if engine.medusa_heads and engine.speculation in ("ngram", "mtp"):
        raise InvalidJob(f"engine.medusa_heads: remove it, or engine.speculation: {engine.speculation}")
    if engine.speculation == "mtp":
        has_head = any(map(config.get, _MTP_KEYS)) or config["model_type"] == "qwen3_next"  # whose config is silent
        if not has_head or not has_description(config) or engine.weights == "random":
            raise InvalidJob("engine.speculation is mtp, but this model has no MTP head to load: set auto or ngram")
    if setup.model.medusa_folder:
        shape, width = read_medusa_shape(setup.model.medusa_folder), config.get("hidden_size") or config.get("n_embd")
        if shape.width != (width or shape.width) or shape.vocab_size not in (None, vocab_size):
            raise InvalidJob(
                f"engine.medusa_heads are another model's: they take a width of {shape.width} and give "
                f"{shape.vocab_size or vocab_size} logits, where this one has {width} and {vocab_size}"
            )
        if (deepest := max(map(len, engine.medusa_choices or [()]))) > shape.num_heads:
            raise InvalidJob(f"engine.medusa_choices has a path of {deepest}, but there are {shape.num_heads} heads")
    if (paths := engine.medusa_choices) and max(len(paths), 1 + max(map(max, paths))) > MAX_TREE_DRAFTS:
        raise InvalidJob(
            f"engine.medusa_choices: builtin takes at most {MAX_TREE_DRAFTS} paths, of numbers below {MAX_TREE_DRAFTS}"
        )


def medusa_tree(setup: Setup) -> HeadTree:
    """Without `medusa_choices`, the chain of each head's best guess."""
    assert setup.model.medusa_folder is not None
    if setup.engine.medusa_choices:
        return HeadTree(setup.engine.medusa_choices)
    return HeadTree.chain(min(read_medusa_shape(setup.model.medusa_folder).num_heads, MAX_CHAIN_DRAFTS))

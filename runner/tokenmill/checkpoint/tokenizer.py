"""A model's tokenizer and chat template, without torch: transformers' tokenizers take seconds to import it."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.checkpoint.chat import ChatTemplate
from tokenmill.checkpoint.files import ModelFiles, read_json
from tokenmill.checkpoint.responses import ResponseParser, response_parser
from tokenmill.errors import InvalidJob

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_CONVERT = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=sys.argv[3] == "True")
if not hasattr(tokenizer, "backend_tokenizer"):
    sys.exit(f"{type(tokenizer).__name__} has no tokenizer.json form")
tokenizer.save_pretrained(sys.argv[2])
"""


class Tokenizer:
    """Read from a folder with a tokenizer.json."""

    def __init__(self, folder: Path) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InvalidJob(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
        self.backend.no_padding()
        self.backend.no_truncation()
        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if self.backend.token_to_id(token["content"]) is None:
                self.backend.add_tokens([tokenizers.AddedToken(**token)])
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in _SPECIAL_TOKENS
            if (token := config.get(name))
        }
        self.bos_id, self.eos_id, self.pad_id = map(self._special_id, ("bos_token", "eos_token", "pad_token"))
        self._chat_source = _chat_source(folder, config)
        self._response_template = config.get("response_template")
        self._always_adds_bos = bool(config.get("add_bos_token")) and self.bos_id is not None

    def encode(self, texts: Sequence[str], *, is_chat: bool = False) -> list[list[int]]:
        """Plain text gets the model's BOS, and a rendered chat has its template's. Neither ever starts with two."""
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=not is_chat)
        rows: list[list[int]] = [encoding.ids for encoding in encodings]
        for ids in rows:
            while ids[:2] == [self.bos_id, self.bos_id]:
                del ids[0]
            if self._always_adds_bos and not is_chat and self.bos_id is not None and ids[:1] != [self.bos_id]:
                ids.insert(0, self.bos_id)
        return rows

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Special tokens stay, so that the text says all that the ids do."""
        if len(rows) == 1:  # waking the thread pool would take longer
            return [self.backend.decode(rows[0], skip_special_tokens=False)]
        return list(self.backend.decode_batch(rows, skip_special_tokens=False))

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return None if self._chat_source is None else ChatTemplate(self._chat_source, self._special_tokens)

    @cached_property
    def responses(self) -> ResponseParser:
        return response_parser(self._chat_source or "", self._response_template)

    def render_chat(self, messages: list[dict[str, Any]], *, generate: bool = True, **variables: Any) -> str:
        """Unless it is to `generate` from, a chat that ends with the assistant's turn is closed."""
        if self.chat_template is None:
            raise InvalidJob("the model has no chat template")
        return self.chat_template.render(messages, generate, variables)

    def _special_id(self, name: str) -> int | None:
        return self.backend.token_to_id(self._special_tokens[name]) if name in self._special_tokens else None


def load_tokenizer(model: ModelFiles) -> Tokenizer:
    if model.tokenizer_folder is None:
        raise InvalidJob(f"{model.folder} has no tokenizer. Set engine.tokenizer to a hub id or a folder with one")
    return _load(model.tokenizer_folder, model.trust_remote_code)


@cache
def _load(folder: Path, trust_remote_code: bool) -> Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return Tokenizer(folder)
    with tempfile.TemporaryDirectory() as converted:  # by transformers, in a child, to keep torch out of this process
        command = [sys.executable, "-c", _CONVERT, str(folder), converted, str(trust_remote_code)]
        child = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=converted)
        if child.returncode:
            cause = " ".join(child.stderr.strip().splitlines()[-3:])
            raise InvalidJob(f"{folder} has no tokenizer.json, and transformers could not make one: {cause}")
        return Tokenizer(Path(converted))


def _chat_source(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template

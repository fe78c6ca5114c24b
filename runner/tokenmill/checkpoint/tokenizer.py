"""A model's tokenizer and chat template, without torch: transformers' tokenizers take seconds to import it."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.checkpoint.chat import ChatTemplate
from tokenmill.checkpoint.files import ModelFiles, read_json
from tokenmill.checkpoint.responses import ResponseParser, response_parser
from tokenmill.errors import InvalidJob

BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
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
        self._special_tokens = _named_tokens(config)
        self.bos_id, self.eos_id, self.pad_id = map(self._special_id, ("bos_token", "eos_token", "pad_token"))
        self._chat_sources = _chat_sources(folder, config)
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
            texts = [self.backend.decode(rows[0], skip_special_tokens=False)]
        else:
            texts = self.backend.decode_batch(rows, skip_special_tokens=False)
        for index, text in enumerate(texts) if self._byte_of else ():
            if BROKEN_CHARACTER in text:
                texts[index] = self.backend.decode(self._with_whole_characters(rows[index]), skip_special_tokens=False)
        return texts

    def decode_answers(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """The text that each adds to the text before it. At the start of a text, SentencePiece drops a space."""
        if not self.decodes_by_context:
            return self.decode(rows)
        letter, skipped = self._letter
        return [text[skipped:] for text in self.decode([[*letter, *ids] for ids in rows])]

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be a part of a character."""
        if token in self._byte_of:
            return bytes([self._byte_of[token]])
        (text,) = self.decode_answers([[token]])
        if self.decodes_by_context or BROKEN_CHARACTER not in text:
            return text.encode()
        # A byte-level vocabulary spells a visible byte as itself, and the others in their order from U+0100 on.
        others = [*range(33), *range(127, 161), 173]
        return bytes(code if code < 256 else others[code - 256] for code in map(ord, self.backend.id_to_token(token)))

    @cached_property
    def decodes_by_context(self) -> bool:
        """Whether a token's text can depend on the tokens around it."""
        return not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)

    @cached_property
    def _letter(self) -> tuple[list[int], int]:
        ids = self.backend.encode("a", add_special_tokens=False).ids
        return ids, len(self.decode([ids])[0])

    @cached_property
    def _byte_of(self) -> dict[int, int]:
        """The tokens with which SentencePiece spells a character that has none of its own."""
        ids = {self.backend.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(256)}
        return {token: byte for token, byte in ids.items() if token is not None}

    def _with_whole_characters(self, ids: Sequence[int]) -> list[int]:
        """One bad byte would make the decoder give up on every character in its run of byte tokens."""
        token_of, mended = {byte: token for token, byte in self._byte_of.items()}, list[int]()
        for is_byte, run in groupby(ids, self._byte_of.__contains__):
            if is_byte:
                text = bytes(self._byte_of[token] for token in run).decode(errors="replace")
                mended += (token_of[byte] for byte in text.encode() if byte in token_of)
            else:
                mended += run
        return mended

    @cached_property
    def end_ids(self) -> list[int]:
        """What the tokenizer says ends an answer: its EOS, and the special token that closes a chat's turn."""
        ids = [self.eos_id, self._special_id("eot_token")]
        with suppress(Exception):  # a broken template matters only to chats, which will say so
            chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The answer"}]
            closing = self.render_chat(chat, generate=False).rpartition("The answer")[2].lstrip()
            added = self.backend.get_added_tokens_decoder().items()
            ids += [id_ for id_, token in added if token.special and closing.startswith(token.content)]
        return [id_ for id_ in dict.fromkeys(ids) if id_ is not None]

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate(self._chat_sources, self._special_tokens) if "default" in self._chat_sources else None

    @cached_property
    def responses(self) -> ResponseParser:
        return response_parser("".join(self._chat_sources.values()), self._response_template)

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


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Such as `eos_token`, and a model's own, such as `boi_token`."""
    extra = config.get("extra_special_tokens")
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}


def _chat_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if sources := {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.is_file()}:
        return sources
    template = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template if entry["name"] in files}
    return {"default": template} if template else {}

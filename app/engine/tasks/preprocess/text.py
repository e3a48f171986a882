"""A text as a model's inputs, through the tokenizer in its metadata."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import re2
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.metadata import TokenizerMetadata
from litesplit.errors import InputMismatch, InvalidModel

Encoder = Callable[[str], dict[str, Array]]
_BERT_INPUTS = "ids", "segment_ids", "mask"
# What is read of a text for a model that takes any number of tokens, and for BERT, which reads all before it cuts.
_MAX_TOKENS, _MAX_CHARACTERS = 1 << 16, 1 << 20
_MAX_WORD_CHARACTERS = 100


def text_encoder(ports: Ports) -> Encoder:
    first = ports.inputs[0]
    if first.tensor.dtype is DType.STRING:
        return lambda text: {first.name: np.full((1,) * len(first.shape), text.encode(), object)}
    for port in ports.inputs:
        if (tokenizer := port.metadata.tokenizer or ports.metadata.tokenizer) and tokenizer.delimiter is not None:
            return _regex_encoder(port, tokenizer, tokenizer.delimiter)
        if tokenizer:
            return _bert_encoder(ports.inputs, tokenizer)
    raise InputMismatch("The model's metadata has no regex or BERT tokenizer: send its token ids as .npy.")


def _lines(tokenizer: TokenizerMetadata) -> list[str]:
    # `splitlines` would also split at characters that are tokens.
    lines = (line.removesuffix("\r") for line in tokenizer.vocabulary.decode("utf-8-sig", "replace").split("\n"))
    return list(filter(None, lines))


def _broken(cause: str) -> InvalidModel:
    return InvalidModel(f"The model's tokenizer {cause}: write its metadata again, or send token ids as .npy.")


def _capacity(port: Port) -> int:
    return port.shape[-1] if port.shape and port.shape[-1] > 0 else _MAX_TOKENS


def _row(port: Port, values: Sequence[int], padding: int = 0) -> Array:
    length = len(values) if port.shape[-1:] == (-1,) else _capacity(port)
    return np.array([*values, *[padding] * length][:length]).reshape((1,) * (len(port.shape) - 1) + (-1,))


def _regex_encoder(port: Port, tokenizer: TokenizerMetadata, pattern: str) -> Encoder:
    options = re2.Options()
    options.log_errors = False
    try:
        ids = {word: int(number) for word, number, *_ in (line.split(" ") for line in _lines(tokenizer))}
        # RE2 is what a phone uses. Its \w is ASCII, and no pattern can make it slow.
        delimiter = re2.compile(pattern.encode(), options)
    except ValueError as error:
        raise _broken("has a line in its vocabulary that is not a word and its number") from error
    except re2.error as error:
        raise _broken(f"splits at {pattern[:80]!r}, which is no regular expression") from error
    if not {"<PAD>", "<UNKNOWN>"} <= ids.keys():
        raise _broken("lacks <PAD> or <UNKNOWN> in its vocabulary")
    start = [ids["<START>"]] if "<START>" in ids else []

    def words(text: bytes) -> Iterator[bytes]:
        position = 0
        for match in delimiter.finditer(text):
            yield text[position : match.start()]
            position = match.end()
        yield text[position:]

    def encode(text: str) -> dict[str, Array]:
        found = islice(filter(None, words(text[:_MAX_CHARACTERS].encode())), _capacity(port))
        tokens = [ids.get(word.decode(errors="replace"), ids["<UNKNOWN>"]) for word in found]
        return {port.name: _row(port, start + tokens, ids["<PAD>"])}

    return encode


def _bert_encoder(inputs: Sequence[Port], tokenizer: TokenizerMetadata) -> Encoder:
    ids = {word: number for number, word in enumerate(_lines(tokenizer))}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= ids.keys():
        raise _broken("lacks [CLS], [SEP] or [UNK] in its vocabulary")
    if len(inputs) != len(_BERT_INPUTS):
        raise _broken(f"fills three inputs, and the model has {len(inputs)}")
    named = {port.metadata.name: port for port in inputs}
    tokens, segments, mask = [named[name] for name in _BERT_INPUTS] if named.keys() == {*_BERT_INPUTS} else inputs
    pieces = Tokenizer(models.WordPiece(ids, unk_token="[UNK]", max_input_chars_per_word=_MAX_WORD_CHARACTERS))
    pieces.normalizer = normalizers.BertNormalizer(clean_text=False, strip_accents=False, lowercase=False)
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    compiled = pieces.compile()

    def encode(text: str) -> dict[str, Array]:
        # A phone lowers only ASCII letters, as `bytes.lower` does.
        found = compiled.encode(text[:_MAX_CHARACTERS].encode().lower().decode()).ids
        row = [ids["[CLS]"], *found[: max(_capacity(tokens) - 2, 0)], ids["[SEP]"]]
        filled = (tokens, row), (segments, [0] * len(row)), (mask, [1] * len(row))
        return {port.name: _row(port, values) for port, values in filled}

    return encode

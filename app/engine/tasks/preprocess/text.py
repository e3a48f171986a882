"""A text as a model's inputs, through the tokenizer in its metadata or the one that a vocabulary implies."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import re2

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.metadata import TokenizerMetadata
from litesplit.errors import InputMismatch, InvalidModel, InvalidSettings

# Gives the inputs, and whether the text was cut to fit them.
Encoder = Callable[[str], tuple[dict[str, Array], bool]]
_BERT_INPUTS = "ids", "segment_ids", "mask"
_BERT_TOKENS = frozenset({"[CLS]", "[SEP]", "[UNK]"})
_WORD_TOKENS = frozenset({"<PAD>", "<UNKNOWN>"})
# What TensorFlow's Model Maker, whose vocabularies have those tokens, splits a text at.
_BETWEEN_WORDS = r"[^\w']+"
# What is read of a text for a model that takes any number of tokens, and for BERT, which reads all before it cuts.
_MAX_TOKENS, _MAX_CHARACTERS = 1 << 16, 1 << 20
_MAX_WORD_CHARACTERS = 100


def text_encoder(ports: Ports, vocabulary: Sequence[str] = ()) -> Encoder:
    """With a `vocabulary`, which `check_vocabulary` has passed, the metadata's tokenizer is not used."""
    first = ports.inputs[0]
    if first.tensor.dtype is DType.STRING:
        return lambda text: ({first.name: np.full((1,) * len(first.shape), text.encode(), object)}, False)
    if vocabulary:
        return _implied_encoder(ports, vocabulary)
    for port in ports.inputs:
        if (tokenizer := port.metadata.tokenizer or ports.metadata.tokenizer) and tokenizer.delimiter is not None:
            return _regex_encoder(port, tokenizer, tokenizer.delimiter)
        if tokenizer:
            return _bert_encoder(ports.inputs, tokenizer)
    raise no_tokenizer()


def no_tokenizer() -> InvalidSettings:
    return InvalidSettings(
        "The model's metadata has no regex or BERT tokenizer: give the file of its tokens as vocabulary, or send token "
        "ids as .npy."
    )


def check_vocabulary(ports: Ports, vocabulary: Sequence[str]) -> None:
    """Raise `InputMismatch` unless the vocabulary implies a tokenizer, and fits the model."""
    rows = _ids_input(ports).table_rows
    if rows and len(vocabulary) > rows:
        raise InputMismatch(
            f"The vocabulary has {len(vocabulary):,} tokens, but the model knows {rows:,}: give the model's own."
        )
    if _BERT_TOKENS.issubset(vocabulary):
        _bert_inputs(ports)
    elif not _WORD_TOKENS.issubset(vocabulary):
        raise InputMismatch(
            "The vocabulary has neither <PAD> and <UNKNOWN> nor BERT's [CLS], [SEP] and [UNK], so it does not tell how "
            "a text becomes tokens: add the model's own under those names, or send token ids as .npy."
        )


def _ids_input(ports: Ports) -> Port:
    return max(ports.inputs, key=lambda port: (port.table_rows, not re.search("mask|type|segment", _names(port))))


def _names(port: Port) -> str:
    return f"{port.metadata.name} {port.name} {port.tensor.name}".lower()


def _bert_inputs(ports: Ports) -> tuple[Port, Port | None, Port | None]:
    """The inputs for the tokens, their segments and their mask. Unlike a mask, segments are looked up in a table."""
    tokens = _ids_input(ports)
    others = [port for port in ports.inputs if port is not tokens]
    segments = [port for port in others if port.table_rows or re.search("type|segment", _names(port))]
    masks = [port for port in others if port not in segments and (segments or "mask" in _names(port))]
    if len(segments) > 1 or len(masks) > 1 or len(segments) + len(masks) < len(others):
        raise InputMismatch(
            f"Neither the graph nor their names tell which of the inputs {[port.name for port in others[:8]]} are "
            "BERT's mask and segments: send token ids as .npz."
        )
    return tokens, next(iter(segments), None), next(iter(masks), None)


def _implied_encoder(ports: Ports, vocabulary: Sequence[str]) -> Encoder:
    ids = {token: number for number, token in enumerate(vocabulary) if token}
    # A vocabulary with no capitals was made from texts in lower case.
    is_cased = any(re.search("[A-Z]", token) for token in ids if not token.startswith(("[", "<")))
    if _BERT_TOKENS.issubset(ids):
        return _piece_encoder(*_bert_inputs(ports), ids=ids, as_trained=True, is_cased=is_cased)
    between = re.compile(_BETWEEN_WORDS)
    return _word_encoder(_ids_input(ports), ids, lambda text: iter(between.split(text if is_cased else text.lower())))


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
    if not _WORD_TOKENS.issubset(ids):
        raise _broken("lacks <PAD> or <UNKNOWN> in its vocabulary")

    def words(text: str) -> Iterator[str]:
        content = text.encode()
        position = 0
        for match in delimiter.finditer(content):
            yield content[position : match.start()].decode(errors="replace")
            position = match.end()
        yield content[position:].decode(errors="replace")

    return _word_encoder(port, ids, words)


def _word_encoder(port: Port, ids: Mapping[str, int], words: Callable[[str], Iterator[str]]) -> Encoder:
    start = [ids["<START>"]] if "<START>" in ids else []
    capacity = _capacity(port)

    def encode(text: str) -> tuple[dict[str, Array], bool]:
        found = islice(filter(None, words(text[:_MAX_CHARACTERS])), capacity + 1)
        tokens = [*start, *(ids.get(word, ids["<UNKNOWN>"]) for word in found)]
        is_cut = len(tokens) > capacity or len(text) > _MAX_CHARACTERS
        return {port.name: _row(port, tokens[:capacity], ids["<PAD>"])}, is_cut

    return encode


def _bert_encoder(inputs: Sequence[Port], tokenizer: TokenizerMetadata) -> Encoder:
    ids = {word: number for number, word in enumerate(_lines(tokenizer))}
    if not _BERT_TOKENS.issubset(ids):
        raise _broken("lacks [CLS], [SEP] or [UNK] in its vocabulary")
    if len(inputs) != len(_BERT_INPUTS):
        raise _broken(f"fills three inputs, and the model has {len(inputs)}")
    named = {port.metadata.name: port for port in inputs}
    tokens, segments, mask = [named[name] for name in _BERT_INPUTS] if named.keys() == {*_BERT_INPUTS} else inputs
    return _piece_encoder(tokens, segments, mask, ids=ids, as_trained=False, is_cased=False)


def _piece_encoder(
    tokens: Port, segments: Port | None, mask: Port | None, *, ids: dict[str, int], as_trained: bool, is_cased: bool
) -> Encoder:
    """BERT's word pieces: as in training, or else as on a phone, which lowers only ASCII letters and keeps accents."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    pieces = Tokenizer(models.WordPiece(ids, unk_token="[UNK]", max_input_chars_per_word=_MAX_WORD_CHARACTERS))
    lowers = as_trained and not is_cased
    pieces.normalizer = normalizers.BertNormalizer(clean_text=as_trained, strip_accents=lowers, lowercase=lowers)
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    compiled = pieces.compile()
    room = max(_capacity(tokens) - 2, 0)

    def encode(text: str) -> tuple[dict[str, Array], bool]:
        start = text[:_MAX_CHARACTERS]
        found = compiled.encode(start if as_trained else start.encode().lower().decode()).ids
        row = [ids["[CLS]"], *found[:room], ids["[SEP]"]]
        filled = (tokens, row), (segments, [0] * len(row)), (mask, [1] * len(row))
        is_cut = len(found) > room or len(text) > _MAX_CHARACTERS
        return {port.name: _row(port, values) for port, values in filled if port}, is_cut

    return encode

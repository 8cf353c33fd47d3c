"""The WordPiece vocabulary and the name tags, fitted on the training split."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import batched

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from phmr.core.caching import cache_recent
from phmr.core.settings import FrozenModel
from phmr.core.text import normalize_text
from phmr.corpus.anonymization import (
    NEW_PERSON,
    TAG,
    assign_tags,
    find_proper_names,
    find_recurring_characters,
    has_case,
    replace_names,
)
from phmr.corpus.casts import CastIndex
from phmr.corpus.names import NameMatcher
from phmr.corpus.records import Character, Clip, Dataset
from phmr.corpus.traits import MBTI, Traits, TraitScheme, fit_trait_scheme

PAD = "[PAD]"
UNKNOWN = "[UNK]"
SOMEONE = "[someone]"
NO_TYPE = "[no type]"
# A tokenizer `Encoding` is far larger than its ids, so texts are encoded in batches to bound memory.
_ENCODE_BATCH_SIZE = 4096


class Vocabulary(FrozenModel):
    """The state fitted on text and cast. `pieces` are the tokens in id order; `tags` maps character keys to tags.

    `literal_names` fixes how a saved model matches names: see `NameMatcher`. Bundle format 1 does not record it.
    `own_tags` are the tags that identify one character in every split.
    """

    pieces: tuple[str, ...]
    tags: dict[str, str]
    characters: tuple[Character, ...]
    proper_names: tuple[str, ...]
    literal_names: bool = True
    scheme: TraitScheme = MBTI
    own_tags: tuple[str, ...] = ()


def _build_tokenizer(pieces: Sequence[str]) -> Tokenizer:
    token_ids = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(token_ids, unk_token=UNKNOWN))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


@cache_recent(2)
def _build_tokenizer_with_tags(pieces: tuple[str, ...]) -> Tokenizer:
    tokenizer = _build_tokenizer(pieces)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in (SOMEONE, *filter(TAG.fullmatch, pieces))])
    return tokenizer


def _collect_training_texts(dataset: Dataset) -> list[str]:
    """Return the training split's lines and options without character names, and its unlisted speakers' names."""
    casts = CastIndex.from_dataset(dataset)
    clips = [clip for clip in dataset.clips.values() if clip.split == "train"]
    clip_texts = [(clip.name, line.text) for clip in clips for line in clip.dialogue + clip.behaviors]
    clip_texts += [(question.clip, option) for question in dataset.labelled("train") for option in question.options]
    replacements = {character.key: " " for character in dataset.characters}
    texts = [casts.get_name_matcher(clip_name).replace(text, replacements) for clip_name, text in clip_texts]
    for clip in clips:
        for line in clip.dialogue:
            if line.speaker and not casts.find_character(clip.name, line.speaker):
                texts.append(line.speaker)
    return texts


def fit_vocabulary(dataset: Dataset, size: int) -> Vocabulary:
    """Fit a vocabulary of target `size` on the training split of `dataset`. The result is deterministic."""
    tags = assign_tags(dataset)
    scheme = fit_trait_scheme(dataset)
    texts = _collect_training_texts(dataset)
    tokenizer = _build_tokenizer([])

    type_tokens = [f"[{type_name}]" for type_name in scheme.types if scheme.has_tokens]
    special_tokens = [PAD, UNKNOWN, SOMEONE, NO_TYPE, *type_tokens, NEW_PERSON, *dict.fromkeys(tags.values())]
    # The trainer numbers continuation tokens in hash order and breaks merge ties by id, so their ids are fixed here.
    alphabet = tokenizer.normalizer.normalize_str("".join(set("".join(texts))))
    special_tokens += [f"##{letter}" for letter in sorted(set(alphabet) - {" "})]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size, min_frequency=2, special_tokens=special_tokens, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    token_ids = tokenizer.get_vocab()
    return Vocabulary(
        pieces=tuple(sorted(token_ids, key=token_ids.__getitem__)),
        tags=tags,
        characters=tuple(dataset.characters),
        proper_names=tuple(find_proper_names(dataset)),
        literal_names=False,
        scheme=scheme,
        own_tags=tuple(tags[key] for key in find_recurring_characters(dataset)),
    )


def _match_vocabulary_characters(vocabulary: Vocabulary, characters: Sequence[Character]) -> dict[str, str]:
    """Map the key of each of `characters` to that of the same character in `vocabulary`, or to "" if there is none."""

    @cache
    def build_matcher(show: str | None) -> NameMatcher:
        cast = [character for character in vocabulary.characters if character.show in (None, show)]
        return NameMatcher(cast, vocabulary.literal_names)

    vocabulary_keys = {}
    for character in characters:
        matches = map(build_matcher(character.show).match_exact, (character.name, *character.aliases))
        vocabulary_keys[character.key] = next(filter(None, matches), "")
    return vocabulary_keys


class Lexicon:
    """A vocabulary applied to a dataset's `characters`. An unseen character gets the tag `NEW_PERSON`.

    People are identified by key. A name in a text is resolved within the show of its clip, which `clips` provide.
    """

    def __init__(self, vocabulary: Vocabulary, characters: Sequence[Character], clips: Iterable[Clip] = ()) -> None:
        self.vocabulary = vocabulary
        self.scheme = vocabulary.scheme
        self.ids = {piece: token_id for token_id, piece in enumerate(vocabulary.pieces)}

        vocabulary_keys = _match_vocabulary_characters(vocabulary, characters)
        matched_keys = set(vocabulary_keys.values())
        all_characters = [character for character in vocabulary.characters if character.key not in matched_keys]
        all_characters += characters
        self.casts = CastIndex(all_characters, clips, vocabulary.literal_names)
        self.tags: dict[str, str] = {}
        self.traits: dict[str, list[float]] = {}
        for character in all_characters:
            vocabulary_key = vocabulary_keys.get(character.key, character.key)
            self.tags[character.key] = vocabulary.tags.get(vocabulary_key, NEW_PERSON)
            personality = getattr(character, self.scheme.name)
            if personality:
                self.traits[character.key] = self.scheme.encode(personality)

        self._find_all_cached = cache(NameMatcher.find_all)
        self._proper_names = frozenset(vocabulary.proper_names)
        # Without spaces around it, a tag would merge with an adjacent word or number.
        self._spaced_tags = {key: f" {tag} " for key, tag in self.tags.items()}
        # A script without case may have no spaces either, so its proper names need a `NameMatcher`.
        uncased_names = [name for name in vocabulary.proper_names if not has_case(name)]
        self._uncased_matcher = NameMatcher(map(Character, uncased_names))
        self._uncased_tags = dict.fromkeys(uncased_names, f" {NEW_PERSON} ")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The WordPiece tokenizer, which encodes each tag as one token."""
        return _build_tokenizer_with_tags(self.vocabulary.pieces)

    def get_type_token(self, traits: Traits | None) -> int:
        """Return the token id of the type of `traits`, or of `NO_TYPE` if it is unknown or has no token."""
        return self.ids[f"[{self.scheme.to_type(traits)}]" if traits and self.scheme.has_tokens else NO_TYPE]

    def find_characters(self, text: str, clip: str) -> list[str]:
        """Return the keys of the characters that `text`, from the clip named `clip`, mentions."""
        return self._find_all_cached(self.casts.get_name_matcher(clip), text)

    def replace_names_with_tags(self, text: str, clip: str) -> str:
        """Replace each listed character's name in `text`, from the clip named `clip`, with their tag."""
        if self.vocabulary.literal_names or text.isascii():
            return self.casts.get_name_matcher(clip).replace(text, self.tags)
        return normalize_text(self.casts.get_name_matcher(clip).replace(text, self._spaced_tags))

    def anonymize(self, text: str, clip: str, placeholder: str = SOMEONE) -> str:
        """Replace every name in `text`, from the clip named `clip`, with `placeholder`."""
        text = self.replace_names_with_tags(text, clip)
        if self._uncased_tags and not self.vocabulary.literal_names:
            text = normalize_text(self._uncased_matcher.replace(text, self._uncased_tags))
        return replace_names(text, self._proper_names, placeholder)

    def encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Yield the token ids of each of `texts`."""
        for batch in batched(texts, _ENCODE_BATCH_SIZE, strict=False):
            for encoding in self.tokenizer.encode_batch_fast(batch, add_special_tokens=False):
                yield encoding.ids

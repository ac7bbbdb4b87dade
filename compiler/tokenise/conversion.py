"""The text and the records that a config names, as token files for its program."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from shardwright.backends.runtime.data import opening
from shardwright.backends.runtime.data.corrupted import Pairs
from shardwright.backends.runtime.data.formats import is_token_file, open_tokens
from shardwright.backends.runtime.data.makers import MAKERS
from shardwright.backends.runtime.data.task_dataset import TaskDataset
from shardwright.backends.runtime.data.tokens import Corpus
from shardwright.backends.runtime.errors import UsageError, counted
from shardwright.compiler import tokenise
from shardwright.compiler.config.keys import default_of, value_of
from shardwright.compiler.config.schema import Config
from shardwright.compiler.text import Progress
from shardwright.compiler.tokenise.markers import find_markers
from shardwright.compiler.tokenise.tokenizer import BYTE_VALUES
from shardwright.ir.diagnostics import UserError


class Conversion:
    """Tokenises the files that hold no tokens, each into files of its own."""

    def __init__(
        self, config: Config, vocab: int, model_tokenizer: str | None, scratch: Path
    ) -> None:
        self._config, self._data, self._vocab, self._scratch = config, config.data, vocab, scratch
        self._source = config.data.tokenizer or model_tokenizer
        self._hides = config.model.task in MAKERS
        self.tokenizer: tokenise.Tokenizer = tokenise.Bytes()
        self.end_of_text: int | None = None
        self.written: dict[Path | None, Path] = {}
        self.warnings: list[str] = []

    def convert(self, paths: list[Path], *, with_built_in: bool) -> dict[Path | None, str]:
        """The token file for each path, as settings.json names it. None is the built-in text."""
        texts = [path for path in dict.fromkeys(paths) if not is_token_file(path)]
        records = set(filter(tokenise.holds_records, texts))
        for name in ("field", "target_field", "chat_template"):
            if getattr(self._data, name) and not records:
                message = f"`data.{name}` has no effect, since no data is JSON Lines or Parquet"
                raise UserError(message, key=f"data.{name}", help="leave it out")
        sources: list[Path | None] = [*[None] * with_built_in, *texts]
        self._choose_tokenizer(sources, [path for path in paths if path not in texts])
        data = self._data
        needs_index = not data.pack or data.overlong != "split"
        needs_index |= data.mask_documents and (data.end_of_text, self.end_of_text) == (None, None)
        with tokenise.progress_bar(texts) as bar:
            for source in sources:
                self._write(source, needs_index or source in records, bar.update)
        names = {
            path: str(token.relative_to(self._scratch)) for path, token in self.written.items()
        }
        return {path: str(path) for path in paths} | names

    def markers(self, decoder_start: int | None) -> dict[str, Any]:
        """For settings.json, if the task needs them."""
        if not self._hides:
            return {}
        found = find_markers(
            self._config, self.tokenizer, self._vocab, decoder_start, self._scratch
        )
        return {"markers": asdict(found)}

    def warn_of_guesses(self, sources: opening.Sources) -> None:
        """Only bytes are known to leave the vocabulary's last tokens unused."""
        if not sources.maker:
            return
        corpora = [
            s for s in sources.training if isinstance(s, Corpus) and not isinstance(s, Pairs)
        ]
        if not corpora and not any(
            isinstance(s, TaskDataset) and s.hides for s in sources.training
        ):
            self.warnings += [
                f"{key} does not change the training data, which has its own targets"
                for key in ("data.mask_rate", "data.mask_span", "data.mask_token")
                if value_of(self._config, key) != default_of(key)
            ]
            return
        if self._source or self._data.mask_token is not None:
            return
        masks = sources.maker.markers.masks
        are_bytes = {path for c in corpora for path in c.paths} <= set(self.written.values())
        if not (corpora and are_bytes) or masks[-1] < BYTE_VALUES:
            self.warnings.append(
                f"with no tokenizer, token {masks[0]} stands for what is hidden"
                + ", as do those below it" * (len(masks) > 1)
                + "; set data.tokenizer or data.mask_token"
            )

    @contextmanager
    def blaming_the_text(self) -> Iterator[None]:
        """Errors name the user's file rather than the tokens that were made from it."""
        try:
            yield
        except UsageError as error:
            for source, tokens in self.written.items():
                origin = str(source or "the built-in text")
                error.at = error.at and error.at.replace(str(tokens), origin)
            raise

    def _choose_tokenizer(self, texts: list[Path | None], token_files: list[Path]) -> None:
        data, model, vocab = self._data, self._config.model, self._vocab
        if data.end_of_text is not None and data.end_of_text >= vocab:
            message = f"`data.end_of_text` is beyond the vocabulary of {vocab}"
            raise UserError(message, key="data.end_of_text", help="give the tokenizer's own token")
        seeks_end = data.mask_documents and data.end_of_text is None
        seeks_end = seeks_end and not all(open_tokens(path).index for path in token_files)
        if not (texts or seeks_end or self._hides):
            if data.tokenizer and not model.hf:  # Otherwise it is exported with the model.
                self.warnings.append(
                    "data.tokenizer is not used, since the data is tokenised already"
                )
        elif self._source:
            name = data.tokenizer or "the model's tokenizer"
            self.tokenizer = tokenise.load_tokenizer(self._source, name, "data.tokenizer")
            self.end_of_text = self.tokenizer.end_of_text
        elif model.hf and model.pretrained and texts:
            self.warnings.append(
                "the pretrained model has no tokenizer, so it gets bytes as tokens"
            )
        if None in texts and not self._source and vocab < BYTE_VALUES:
            self.warnings.append(
                f"the built-in text's bytes are taken modulo the vocabulary of {vocab}"
            )
            self.tokenizer = tokenise.Bytes(vocab)

    def _write(self, source: Path | None, indexed: bool, progress: Progress) -> None:
        prefix = self._scratch / opening.FOLDER / f"tokens-{len(self.written)}"
        data, takes_pairs = self._data, self._config.model.task == "seq2seq"
        pairs = tokenise.pair_fields(data.field, data.target_field) if takes_pairs else ()
        recipe = tokenise.Recipe(
            self.tokenizer, data.field, data.chat_template, pairs, data.end_of_text
        )
        text = source or [topics[name] for name in sorted(topics)]
        kind = tokenise.PairWriter if indexed else tokenise.BareWriter
        try:
            with kind(prefix, self._vocab) as writer:
                tokenise.tokenise([text], recipe, writer, vocab=self._vocab, progress=progress)
        except OSError as error:
            raise UserError(
                f"cannot write the tokens to {self._scratch}: {error.strerror or error}",
                key="data.path",
                help="set TMPDIR to a folder with room, or tokenise with `shardwright data`",
            ) from None
        self.written[source] = writer.path
        if source and writer.blank:
            blank = counted(writer.blank, "record")
            self.warnings.append(f"left out {blank} with no text in {source.name}")

"""Asks the driver what a grammar allows, on the tiny models' vocabulary."""

from typing import Any

from tokenizers import Tokenizer

from support import TINY

TOKENIZER = TINY / "tiny-flash/tokenizer.json"
reference = Tokenizer.from_file(str(TOKENIZER))


class Grammars:
    def __init__(self, driver: Any) -> None:
        self.driver, self.Refused = driver, driver.Refused
        driver.ask(open=str(TOKENIZER))

    def walks(self, n: int = 24, min_ended: int | None = None, **grammar: Any) -> list[str]:
        """The texts of the random walks through the grammar's masks that came to an end."""
        ended = [ids for ids in self.driver.ask(grammar=grammar, walks=n) if ids is not None]
        assert len(ended) >= (n // 2 if min_ended is None else min_ended)
        return [reference.decode(ids, skip_special_tokens=False) for ids in ended]

    def match_each(self, texts: list[str], **grammar: Any) -> list[bool]:
        return self.driver.ask(grammar=grammar, match=[reference.encode(text).ids for text in texts])

    def matches(self, output: str, **grammar: Any) -> bool:
        return self.match_each([output], **grammar)[0]

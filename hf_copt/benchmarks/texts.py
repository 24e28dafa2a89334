"""The benchmarks' own questions and prose."""

import random
import re
import textwrap
from collections.abc import Iterator
from itertools import cycle
from typing import Any

MAX_SENTENCE_CHARACTERS = 200

# Word problems about as long as GSM8K's.
QUESTIONS = (
    "A bakery makes 240 rolls each morning. It sells three quarters of them before noon at 40 cents each, and the "
    "rest in the afternoon at half price. How many dollars does the bakery take for rolls in one day?",
    "A cyclist rides 18 kilometres to work and the same distance home. She works five days a week, but takes the "
    "train home on Fridays. How far does she ride in four weeks?",
    "A school orders 14 boxes of pencils with 24 pencils in each box. Each of its 9 classes gets 30 pencils, and the "
    "library gets half of those that remain. The others go into the store room. How many pencils go into the store "
    "room?",
    "A tank holds 900 litres. One tap fills it at 25 litres a minute, while a leak lets out 7 litres a minute. If "
    "the tank starts a fifth full, how many minutes pass before it overflows?",
    "A farmer plants 6 rows of apple trees with 11 trees in a row. Each tree gives 45 kilograms of apples a year. A "
    "tenth of the crop is spoiled, and he sells the rest in crates of 9 kilograms for 12 dollars a crate. How much "
    "does he earn in a year?",
    "Tickets for a concert cost 15 dollars for adults and 8 dollars for children. A group of 23 people pays 275 "
    "dollars in all. How many children are in the group?",
    "A printer takes 4 seconds for a page in black and 10 seconds for a page in colour. A report has 85 pages, of "
    "which 20 are in colour. How many minutes does it take to print three copies of the report?",
    "A shop raises the price of a coat from 80 dollars by a quarter, and a month later lowers the new price by 30 "
    "percent for a sale. A customer with a voucher for 5 dollars buys two coats in the sale. What does she pay "
    "altogether?",
)

_SENTENCES = (
    "The council of {town} agreed on {day} to repair the old {building}, which has stood empty since the flood.",
    "Farmers near {town} expect a good harvest of {crop} this year, after a mild and unusually wet spring.",
    "A new bus route will link {town} with the coast, and the first service is due to run on {day}.",
    "Volunteers spent {day} clearing reeds from the river below the {building}, and found a sunken rowing boat.",
    "The price of {crop} fell again at the market, although traders said that demand from the cities was steady.",
    "Strong winds brought down several trees on the road to {town}, and the police closed it until the evening.",
    "An exhibition of local paintings opens at the {building} on {day} and runs until the end of the summer.",
    "Teachers in {town} say that the children have taken well to the garden, where they now grow {crop}.",
    "The ferry company blamed the delay on thick fog, and promised to refund passengers who missed their trains.",
    "Engineers who inspected the {building} found the roof sound, but warned that the walls need new mortar.",
    "A pair of storks has nested on a chimney in {town} for the first time in living memory.",
    "The football club won its match on {day} with a late goal, and has moved up to the middle of the table.",
    "Shopkeepers complain that the roadworks have kept customers away, and have written to the mayor.",
    "The choir will sing in the {building} next month, and the money raised will go to the hospital.",
    "Snow closed the high pass for most of the winter, so goods reached {town} by the long road through the valley.",
    "Researchers have begun to map the marshes, hoping to learn why the eels no longer return in the autumn.",
    "A bakery that has been in one family for generations is moving to larger premises beside the {building}.",
    "The weather should turn warmer by {day}, with light showers in the hills and clear skies further south.",
    "Residents of {town} were told to boil their water for a day while workers replaced a broken pipe.",
    "The railway will carry {crop} to the harbour again, which should take many lorries off the narrow lanes.",
    "Walkers are asked to keep to the paths, because the cliffs have become unstable after the heavy rain.",
    "A collection of letters found in the attic of the {building} has been given to the county archive.",
    "Fishing boats stayed in port on {day}, and their crews used the time to mend nets and paint the decks.",
    "Plans for a wind farm north of {town} have divided opinion, and a public meeting is likely to be held soon.",
)
_WORDS = {
    "town": ("Millbrook", "Eastwick", "Ashford", "Redcliff", "Oakham", "Northgate", "Fairhaven", "Stonebridge"),
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    "building": ("library", "mill", "chapel", "town hall", "station", "museum", "school", "theatre"),
    "crop": ("barley", "apples", "potatoes", "beans", "wheat", "pears", "onions"),
}


def _news(seed: int) -> Iterator[str]:
    """Made-up sentences without end. Each pattern is used once before any is used again."""
    rng = random.Random(seed)
    while True:
        for pattern in reversed(rng.sample(_SENTENCES, len(_SENTENCES))):
            yield pattern.format(**{slot: rng.choice(words) for slot, words in _WORDS.items()})


def _sentences(text: str) -> Iterator[str]:
    """`text` with single spaces, cut after each sentence, and within any that is too long to measure a length by."""
    for sentence in re.split(r"(?<=[.!?]) ", " ".join(text.split())):
        yield from textwrap.wrap(sentence, MAX_SENTENCE_CHARACTERS)


def prose(tokenizer: Any, tokens: int, seed: int = 0, source: str | None = None) -> list[str]:
    """Sentences of about `tokens` tokens in all, and no more: made-up local news, or those of `source` in turn."""
    if source is not None and not source.strip():
        raise ValueError("The text file is empty. Give one with ordinary prose in it.")
    sentences: list[str] = []
    for sentence in _news(seed) if source is None else cycle(_sentences(source)):
        tokens -= max(1, len(tokenizer.encode(" " + sentence, add_special_tokens=False)))
        if tokens < 0:
            break
        sentences.append(sentence)
    return sentences

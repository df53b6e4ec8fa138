"""The requests. Those that give a text take it from the Python that runs them."""

import colorsys
import inspect
from dataclasses import dataclass
from pydoc_data.topics import topics

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))

_MISSPELT = {
    "exceptional": "exeptional",
    "surrounding": "surounding",
    "occurred": "occured",
    "explicitly": "explicitely",
    "specified": "specifed",
}


@dataclass(frozen=True, slots=True)
class Edit:
    name: str
    model: str  # The smallest that makes the edit.
    prompt: str
    text: str  # The part of the prompt that is to be written back.


def edits() -> list[Edit]:
    code = inspect.getsource(colorsys.rgb_to_hsv).strip()
    prose = "\n\n".join(" ".join(paragraph.split()) for paragraph in topics["exceptions"].split("\n\n")[1:4])
    for right, wrong in _MISSPELT.items():
        prose = prose.replace(right, wrong, 1)
    return [
        Edit("Add type hints", SMALL, f"Add type hints to this function:\n\n```python\n{code}\n```", code),
        Edit(
            "Fix spelling",
            MEDIUM,
            f"Fix the spelling mistakes in this text, and change nothing else:\n\n{prose}",
            prose,
        ),
    ]


STORIES = [
    f"Write a long short story about {subject}."
    for subject in (
        "a lighthouse keeper who gets a letter",
        "two sisters who inherit a bakery",
        "the last train of the night",
        "a robot that learns to garden",
        "a map with one wrong street",
        "a storm on a fishing boat",
        "a violin found in an attic",
        "a fox in a city park",
        "the first day on a space station",
        "an old chess player and her pupil",
        "a village that loses its bridge",
        "a cook in a mountain hut",
        "a detective who hates mysteries",
        "a library that opens only in winter",
        "a race across a desert",
        "a painter who goes colour-blind",
    )
]

CHAT = [
    "Why is the sky blue, and why are sunsets red?",
    "I have three days in Lisbon. What should I see?",
    "What is the difference between a virus and a bacterium?",
    "How should I prepare for my first job interview?",
    "Explain inflation to a twelve-year-old.",
    "What caused the fall of the Western Roman Empire?",
    "My bread comes out dense. What am I doing wrong?",
    "Write a polite email that asks my landlord to fix the heating.",
]

CODE = [
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Write a Python class for a least-recently-used cache with get and put.",
    "Write a JavaScript function that debounces another function.",
    "Write a Python function that counts the words in a file and returns the ten most common.",
    "Write a C function that reverses a singly linked list.",
    "Write an SQL query that finds each customer's most recent order.",
    "Write a Python function that finds the shortest path in a graph by breadth-first search.",
    "Write a Bash script that deletes log files older than a week.",
]

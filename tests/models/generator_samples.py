"""What the real generators are asked."""

NEW_TOKENS = 48

STORY = (
    "The ferry left the harbour an hour late, because fog had hidden the channel since dawn. On "
    "deck, a vet who was bound for the islands counted her boxes of vaccine twice, and then went "
    "below to find some tea. The cook told her that the crossing would be rough, and that the "
    "farmer who had sent for her had already telephoned three times. "
)
PROMPTS = [
    "The capital of France is",
    "Translate to German: The house is small, but the garden is wonderful.",
    "def fibonacci(n):\n    ",
    "Question: Why is the sky blue? Answer:",
    "Crème brûlée, 寿司 and 🍕 are",
    "1, 1, 2, 3, 5, 8, 13,",
    "Summarize: " + STORY,
    STORY * 5 + "When they landed,",
]
CONVERSATIONS = [
    [{"role": "user", "content": "What is a lighthouse for?"}],
    [
        {"role": "system", "content": "You answer in one sentence."},
        {"role": "user", "content": "Name a fruit."},
        {"role": "assistant", "content": "An apple."},
        {"role": "user", "content": "And a vegetable?"},
    ],
]

# "The ferry left the harbor an hour late, because of the morning fog."
SPOKEN_PHONEMES = "ðə fˈɛɹi lˈɛft ðə hˈɑːɹbɚɹ ɐn ˈaʊɚ lˈeɪt, bɪkˈʌz ʌvðə mˈɔːɹnɪŋ fˈɑːɡ."

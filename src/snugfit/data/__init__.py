"""From users' files to tokens and masks, without torch.

readers/ yields records, `shapes` makes each a conversation or a raw text, `special_tokens` escapes
it, `template` renders conversations, `tokenizer` and `encoding` make examples of them, and `cache`
keeps those.

    tokenizer = Tokenizer.load(model_folder)
    examples = load_examples("train.csv", tokenizer)
    tokenizer = tokenizer.suited_to(examples)  # A run stores tokenizer.format.to_json().
    train, held_out = hold_out(examples, 0.05, seed=0)
"""

from snugfit.data.columns import DataColumns
from snugfit.data.conversation import Conversation
from snugfit.data.examples import Example, Examples, hold_out, overlap
from snugfit.data.loading import load_examples, read_prompts
from snugfit.data.tokenizer import Tokenizer

__all__ = [
    "Conversation",
    "DataColumns",
    "Example",
    "Examples",
    "Tokenizer",
    "hold_out",
    "load_examples",
    "overlap",
    "read_prompts",
]

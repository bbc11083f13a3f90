"""From users' files to tokens and masks, without torch.

readers/ yields records, `shapes` makes each a conversation or a raw text, `special_tokens` escapes
it, `template` renders conversations, `tokenizer` and `encoding` make examples of them, and `cache`
keeps those.

    codec = Codec.load(model_folder)
    examples = load_examples("train.csv", codec)
    codec = codec.suited_to(examples)  # A run stores codec.format.to_json().
    train, held_out = hold_out(examples, 0.05, seed=0)
"""

from snugfit.text.codec import Codec, PromptFormat
from snugfit.text.columns import Columns
from snugfit.text.conversation import Conversation
from snugfit.text.examples import Example, Examples, Summary, hold_out, overlap
from snugfit.text.loading import load_examples, read_prompts
from snugfit.text.readers import Source
from snugfit.text.tokenizer import TextStream

__all__ = [
    "Codec",
    "Columns",
    "Conversation",
    "Example",
    "Examples",
    "PromptFormat",
    "Source",
    "Summary",
    "TextStream",
    "hold_out",
    "load_examples",
    "overlap",
    "read_prompts",
]

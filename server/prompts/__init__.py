"""From a request to prompt tokens, the engine's rules and a parser for the reply.

    prompter = Prompter(folder, read_config(folder), settings)      # once; raises StartupError
    prompter.tokenizer, prompter.stop_ids                           # for decoding and stopping
    prompter.encode(text, add_special_tokens=True)                  # raw completions and /tokenize
    prompter.rules(Shape(response_format=..., bad_words=...))       # raw completions

    chat = prompter.chat(messages, ChatOptions(tools=..., tool_choice=..., shape=Shape(...)))
    chat.token_ids, chat.rules                                      # for the engine
    chat.links                                                      # its images, if `max_images` allowed any
    chat.parser()                                                   # a new one for each choice
    chat.markers                                                    # special tokens to decode for the parser

Messages, tools and options are plain JSON in OpenAI's shapes, and are checked here: bad input raises `RequestError`.
Every call blocks, is safe on any thread, and releases the GIL while it tokenizes or compiles.
"""

from paceline.server.prompts.options import ChatOptions, Shape
from paceline.server.prompts.prompter import Chat, Prompter

__all__ = ["Chat", "ChatOptions", "Prompter", "Shape"]

"""Finds where a chat prompt's history ends, its question begins, and its answer's header stands."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from blender.prompt import Prompt
from blender.tokenizer.tokenizer import Encoding
from service.prompts.alignment import tokens_in
from service.prompts.messages import Message, Run


def with_turns(prompt: Prompt, messages: Sequence[Message], texts: Mapping[int, Run], encoding: Encoding) -> Prompt:
    """`texts` says where the messages stand that have a text. The question is the last user turn or tool result."""
    roles = [message.role for message in messages]
    asking = max((index for index, role in enumerate(roles) if role in ("user", "tool")), default=0)
    earlier = [run for index, run in texts.items() if index < asking and roles[index] != "system"]
    if earlier and "assistant" in roles[:asking]:
        history_start, history_end = earlier[0][0], earlier[-1][1]
        answers = []
        last_text_end = history_start
        for index, message in enumerate(messages[:asking]):
            if message.role == "assistant":
                answer_start = max(1, tokens_in(encoding, 0, last_text_end).stop)
                answers.append((answer_start, message.content.strip()))
            if index in texts:
                _, last_text_end = texts[index]
        history = tokens_in(encoding, history_start, history_end)
        prompt = replace(prompt, history=history, answered=answers[-1][0], answers=tuple(answers))
    spoken = [run for index, run in texts.items() if roles[index] != "system"]
    if spoken:
        prompt = replace(prompt, preamble=tokens_in(encoding, 0, spoken[0][0]).stop)
    asked = [run for index, run in texts.items() if roles[index] == "user"]
    if asked and roles[asking] == "tool" and not prompt.spans:
        prompt = replace(prompt, lead=tokens_in(encoding, *asked[-1]))
    last = texts.get(len(roles) - 1)
    if last:  # the token after it shows that the message has ended
        prompt = replace(prompt, header=max(1, len(prompt.tokens) - tokens_in(encoding, *last).stop - 1))
    return prompt

"""Holds a model's final answer to its schema, and sends a wrong one back."""

import re
from typing import Any

from stepline.agents.models.prompts import CheckedPrompt, Message, Prompt, Turn, UserMessage
from stepline.schemas.errors import JsonError, StepFailed, WrongAnswer
from stepline.schemas.support import Shape, exact_json
from stepline.state.journal.entries import Note
from stepline.state.runs import Run

_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)```\s*", re.DOTALL)


def begin(instructions: str, schema: dict[str, Any] | None, *messages: Message) -> CheckedPrompt:
    if schema is not None:
        demand = "Your final answer must be JSON alone, valid against this schema:\n"
        instructions += f"\n\n{demand}{exact_json.dumps(schema).decode()}"
    return CheckedPrompt(instructions.strip(), list(messages), output_schema=schema)


def json_in(text: str) -> Any:
    fenced = _FENCED.fullmatch(text)
    return exact_json.loads(fenced[1] if fenced else text)


class Answers:
    def __init__(self, run: Run, shape: Shape | None, max_retries: int) -> None:
        self._run = run
        self._shape = shape
        self._retries_left = (max_retries + 1) * run.journal.tries - 1

    async def accept(self, path: str, turn: Turn, prompt: Prompt) -> Any:
        """The answer as text, or as JSON if there is a schema. Raises WrongAnswer."""
        correction_path = f"{path}/correction"
        problem = ""
        # A journaled correction stands even if today's schema would accept the answer.
        if not self._run.journal.get(correction_path):
            try:
                return self._parse(turn)
            except JsonError as error:
                problem = f"it is not JSON ({error})"
            except ValueError as error:
                problem = str(error)
            if self._retries_left <= 0:
                reason = f"The model's answer is still not valid: {problem}"
                raise StepFailed(reason, cause="invalid_output", step=path)
        self._retries_left -= 1
        text = f"That answer is not valid: {problem}. Answer again."
        correction = await self._run.note(Note(path=correction_path, value=text))
        prompt.messages.append(UserMessage(correction.value))
        raise WrongAnswer

    def _parse(self, turn: Turn) -> Any:
        if turn.stop == "empty":
            raise ValueError("it is empty")
        if self._shape is None:
            return turn.text
        answer = json_in(turn.text)
        self._shape.parse(answer)
        return answer

"""vLLM's fields that would change an answer, and that Baton lacks. To ignore one would give a wrong answer."""

from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from gateway.api.http import Body


def _asks_for_nothing(value: Any, info: ValidationInfo) -> Any:
    if value not in (Unsupported.model_fields[str(info.field_name)].default, []):
        raise ValueError("Baton does not support this extension of vLLM's; leave it out")
    return value


Lacking = Annotated[Any, AfterValidator(_asks_for_nothing)]


class Unsupported(Body):
    """Each default is what Baton does. Only that passes, or an empty list."""

    add_generation_prompt: Lacking = True
    allowed_token_ids: Lacking = None
    bad_words: Lacking = None
    chat_template: Lacking = None
    continue_final_message: Lacking = False
    documents: Lacking = None
    include_stop_str_in_output: Lacking = False
    logits_processors: Lacking = None
    prompt_logprobs: Lacking = None
    return_token_ids: Lacking = False
    return_tokens_as_token_ids: Lacking = False
    skip_special_tokens: Lacking = True
    truncate_prompt_tokens: Lacking = None
    use_beam_search: Lacking = False

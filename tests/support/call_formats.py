"""For each format of tool calls: a chat template, and the text that its model would write."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Call = tuple[str, dict[str, Any]]  # a name and its arguments

# It keeps all reasoning, and like Qwen's it trims that and the content. The model may think; with
# enable_thinking the prompt opens the block or closes it.
SKELETON = r"""
{%- if tools %}{{ '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' ~ message.reasoning_content | trim ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content | trim }}
    {%- for item in message.tool_calls %}
        {%- set call = item.function %}
        {%- if not loop.first %}{{ BETWEEN }}
        {%- else %}{{ (AFTER_CONTENT if message.content | trim) ~ BLOCK_OPEN }}
        {%- endif %}
        {{- BEFORE_NAME ~ call.name ~ AFTER_NAME }}
        {%- if TAGGED %}
            {%- for key, value in call.arguments.items() %}
                {{- BEFORE_KEY ~ key }}
                {{- BEFORE_TEXT ~ value if value is string else BEFORE_JSON ~ value | tojson }}
                {{- AFTER_VALUE }}
            {%- endfor %}
        {%- else %}{{ call.arguments | tojson }}
        {%- endif %}
        {{- CALL_CLOSE ~ (BLOCK_CLOSE if loop.last) }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined %}
        {{- '<think>\n' ~ ('\n</think>\n\n' if not enable_thinking) }}
    {%- endif %}
{%- endif %}
"""


@dataclass(frozen=True)
class Format:
    before_name: str
    after_name: str
    call_close: str
    after_content: str = ""
    between: str = ""
    block_open: str = ""
    block_close: str = ""
    before_key: str = ""  # empty: the arguments are one JSON object
    before_text: str = ""
    before_json: str = ""
    after_value: str = ""

    @property
    def template(self) -> str:
        source = SKELETON.replace("TAGGED", "true" if self.before_key else "false")
        for name, text in vars(self).items():
            source = source.replace(name.upper(), json.dumps(text, ensure_ascii=False))
        return source

    def _arguments(self, arguments: dict[str, Any], compact: bool) -> str:
        def dump(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":") if compact else None)

        if not self.before_key:
            return dump(arguments)
        return "".join(
            self.before_key
            + key
            + (
                self.before_text + value
                if isinstance(value, str)
                else self.before_json + dump(value)
            )
            + self.after_value
            for key, value in arguments.items()
        )

    def reply(self, calls: Sequence[Call], content: str = "", compact: bool = False) -> str:
        """With `compact`, its JSON has none of the spaces that the template writes."""
        texts = [
            self.before_name + name + self.after_name + self._arguments(arguments, compact)
            for name, arguments in calls
        ]
        block = self.between.join(text + self.call_close for text in texts)
        lead = content + self.after_content if content else ""
        return lead + self.block_open + block + self.block_close


FORMATS = {
    "hermes": Format(
        '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n", between="\n"
    ),
    "qwen": Format(
        "<tool_call>\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        after_content="\n\n",
        between="\n",
        before_key="<parameter=",
        before_text=">\n",
        before_json=">\n",
        after_value="\n</parameter>\n",
    ),
    "mimo": Format(
        "<tool_call><function=",
        ">",
        "</function></tool_call>",
        before_key="<parameter=",
        before_text=">",
        before_json=">",
        after_value="</parameter>",
    ),
    "spaced-mimo": Format(
        "<tool_call>\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        before_key="<parameter=",
        before_text=">",
        before_json=">",
        after_value="</parameter>\n",
    ),
    "glm": Format(
        "<tool_call>",
        "",
        "</tool_call>",
        before_key="<arg_key>",
        before_text="</arg_key><arg_value>",
        before_json="</arg_key><arg_value>",
        after_value="</arg_value>",
    ),
    "dsml": Format(
        '<｜DSML｜invoke name="',
        '">\n',
        "</｜DSML｜invoke>",
        after_content="\n\n",
        between="\n",
        block_open="<｜DSML｜tool_calls>\n",
        block_close="\n</｜DSML｜tool_calls>",
        before_key='<｜DSML｜parameter name="',
        before_text='" string="true">',
        before_json='" string="false">',
        after_value="</｜DSML｜parameter>\n",
    ),
    # Its calls cannot follow content.
    "llama": Format('{"name": "', '", "parameters": ', "}", between="; "),
}

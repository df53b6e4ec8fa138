"""GLM-4.5, 4.6 and 4.7."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser
from kvrelay.frontend.parsing.tagged_calls import TaggedFormat

GLM45 = ReasoningParser(
    name="glm45",
    aliases=("glm47",),
    mode="enable_thinking",
    model_types=("glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"),
    template_markers=("</think>", "enable_thinking", "[gMASK]"),
)


class Glm45(TaggedFormat):
    name = "glm45"
    aliases: tuple[str, ...] = ("glm",)
    template_markers: tuple[str, ...] = ("<tool_call>", "<arg_key>", "<arg_value>")
    model_types: tuple[str, ...] = ("glm4_moe", "glm4v_moe")
    opener = "<tool_call>"
    key_opener, key_closers = "<arg_key>", ("</arg_key>", "<arg_value>")
    value_closer = "</arg_value>"
    call_closers = ("</tool_call>",)
    between = newline = "\n"
    markers = (opener, key_opener, *key_closers, value_closer, *call_closers)


class Glm47(Glm45):
    name = "glm47"
    aliases = ()
    template_markers = (*Glm45.template_markers, "</arg_key><arg_value>")
    model_types = ("glm4_moe_lite", "glm_moe_dsa")
    between = newline = ""


GLM45_TOOLS = Glm45()
GLM47_TOOLS = Glm47()

"""The ONNX text, shared by every input layout, that computes how much padding an image needs."""

from runtime.backends.model_file import PAD_GREY


def format_padding_constants(multiple: int, prefix: str = "") -> str:
    """Return the constants of `format_padding_nodes` and the pad value `grey`, with `prefix` before each name."""
    return f"""
        int64[6] {prefix}no_pads = {{0, 0, 0, 0, 0, 0}}, float {prefix}grey = {{{PAD_GREY}}},
        int64[1] {prefix}multiple = {{{multiple}}}, int64[1] {prefix}under_multiple = {{{multiple - 1}}}"""


def format_padding_nodes(prefix: str = "") -> str:
    """Return the nodes that compute `pads` from `size` (height, width), with `prefix` before each name.

    `pads` extends the bottom and the right of an NCHW tensor to the next multiple.
    """
    return f"""
        {prefix}size_raised = Add({prefix}size, {prefix}under_multiple)
        {prefix}blocks = Div({prefix}size_raised, {prefix}multiple)
        {prefix}padded_size = Mul({prefix}blocks, {prefix}multiple)
        {prefix}extra = Sub({prefix}padded_size, {prefix}size)
        {prefix}pads = Concat<axis = 0>({prefix}no_pads, {prefix}extra)"""

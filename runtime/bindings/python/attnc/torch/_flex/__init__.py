"""FlexAttention's functions become a tape, then ATen's operators, then terms, and then a spec."""
